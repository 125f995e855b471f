"""Detectors that watch how the model's answer moves under noise."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from stockade.attacks import losses
from stockade.attacks.ascent import Walk, ascend
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context, State
from stockade.core.problem import Problem, pick, without
from stockade.core.threats import Linf
from stockade.guards.heads import highest_rank
from stockade.guards.inconsistency import answers_to, changes
from stockade.guards.lesson import Lesson


def _noisy_answers(pixels: Tensor, context: Context, sigma: float, draws: int) -> Tensor:
    return answers_to([(pixels + sigma * context.normal(*pixels.shape)).clamp(0, 1) for _ in range(draws)], context)


@dataclass(frozen=True, kw_only=True)
class LogOdds:
    """Under noise, an attacked image drifts back to its true class, which gains on the predicted one.

    The score is the largest mean gain over `draws` copies, standardised for that pair of classes on clean images.
    The authors take 256 draws. Roth, Kilcher and Hofmann 2019.
    """

    sigma: float = 0.05
    draws: int = 16
    slow: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(self, "sigma", "draws")

    def fit(self, lesson: Lesson) -> State:
        pixels = lesson.pixels[: max(1000, 20 * lesson.classes)]
        gains, answers = lesson.measure(self.gains, State(), pixels), lesson.subject.tuned(pixels).argmax(1)
        others = gains[without(gains, answers).isfinite()]
        pooled = torch.stack([others.mean(), others.std()])[:, None].expand(2, lesson.classes)
        groups = (gains[answers == label] for label in range(lesson.classes))
        usual = [torch.stack([rows.mean(0), rows.std(0)]) if len(rows) >= 10 else pooled for rows in groups]
        return State(usual=torch.stack(usual))

    def copies(self, pixels: Tensor, context: Context) -> Tensor:
        return _noisy_answers(pixels, context, self.sigma, 2 if context.searching else self.draws)

    def gains(self, pixels: Tensor, context: Context) -> Tensor:
        logits = context.model(pixels)
        drift = self.copies(pixels, context).mean(1) - logits
        return drift - pick(drift, logits.argmax(1))[:, None]

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        answers = context.model(pixels).argmax(1)
        mean, spread = context.state.usual[answers].unbind(1)
        return without((self.gains(pixels, context) - mean) / spread.clamp_min(1e-6), answers).amax(1)


@dataclass(frozen=True, kw_only=True)
class TwoCriteria:
    """A clean image withstands noise, and yet lies near a decision boundary. An attacked one seldom does both.

    The score is the highest rank among clean images of the change under noise, and of the gradient steps (up to `cap`)
    to another answer, with and without a random target. The step sizes are fitted to the model. Hu et al. 2019.
    """

    sigma: float = 0.01
    cap: int = 16
    radius: float = 0.5
    slow: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(self, "sigma", or_zero=True)
        require(2 <= self.cap <= 10_000 and 0 < self.radius < 1, "two-criteria needs cap >= 2 and 0 < radius < 1.")

    def fit(self, lesson: Lesson) -> State:
        """Each kind of step gets the smallest rate of a ladder that leaves hardly more clean images at the cap than
        the best does. Confident answers have tiny gradients, so that rate can be huge."""
        sample, rates = lesson.pixels[:100], []
        for targeted in (True, False):
            capped: dict[float, int] = {}
            for rate in (10.0**power for power in range(12, -5, -1)):
                capped[rate] = int((self.steps(sample, lesson.context(State()), rate, targeted) == self.cap).sum())
                if capped[rate] > min(capped.values()) + len(sample) / 10:
                    break
            rates.append(min(rate for rate in capped if capped[rate] <= min(capped.values()) + len(sample) / 100))
        state = State(rates=torch.tensor(rates))
        return state.add(clean=lesson.measure(self.statistics, state, lesson.pixels[:400]).T.sort().values.contiguous())

    def steps(self, pixels: Tensor, context: Context, rate: float, targeted: bool) -> Tensor:
        """How many steps along the raw gradient of the cross-entropy change each answer."""
        with torch.inference_mode(False):
            model, start = Classifier(context.model.forward, context.model.batch_size), pixels.detach().clone()
            logits = model(start)
            answers, classes = logits.argmax(1), logits.shape[1]
            targets = (answers + 1 + context.integers(classes - 1, len(start))) % classes if targeted else None
            problem, counts = Problem.of(start, answers, Linf(self.radius), targets), torch.full_like(answers, self.cap)

            def until(walk: Walk, rows: Tensor) -> Tensor:
                changed = walk.logits.argmax(1) != walk.problem.labels
                counts[rows[changed]] = walk.step
                return changed

            def rule(walk: Walk) -> Tensor:
                return walk.problem.project(walk.point.add(walk.gradient, alpha=rate))

            ascend(model, problem, start, losses.cross_entropy(problem), rule, self.cap, keep="last", until=until)
        return counts.float()

    def copies(self, pixels: Tensor, context: Context) -> Tensor:
        return _noisy_answers(pixels, context, self.sigma, 1)

    def statistics(self, pixels: Tensor, context: Context) -> Tensor:
        unsteady = changes(pixels, self.copies(pixels, context), context)[:, 0]
        if context.searching:  # the counts have no gradient
            return torch.stack([unsteady, *[torch.zeros_like(unsteady)] * 2], 1)
        # Counts tie often, above all at the cap, and no threshold would give the rate asked for. The margin decides.
        lead = -context.model(pixels).detach().topk(2).values.diff()[:, 0]
        rates = zip(context.state.rates.tolist(), (True, False), strict=True)
        counts = (self.steps(pixels, context, rate, targeted) + lead / (lead + 10) for rate, targeted in rates)
        return torch.stack([unsteady, *counts], 1)

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        return highest_rank(self.statistics(pixels, context), context.state.clean)
