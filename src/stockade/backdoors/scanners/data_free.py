"""Scanners that make their own images: DeepInspect and MM-BD."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from scipy import special

from stockade.attacks import losses
from stockade.attacks.ascent import Walk, ascend
from stockade.backdoors import finding
from stockade.backdoors.finding import Finding, Recovered, Scores, mad_indices, outlier, with_trigger
from stockade.backdoors.inversion import total
from stockade.backdoors.suspect import Suspect
from stockade.backdoors.trigger import Aim, Trigger
from stockade.core.errors import require, require_positive
from stockade.core.problem import Problem, pick
from stockade.core.progress import counter
from stockade.core.threats import L2

_BLOCK_VALUES, _MOST_VALUES = 2**22, 2**27
_LATENT = 100


def _climbed(
    suspect: Suspect,
    targets: Tensor,
    start: Callable[[Tensor], Tensor],
    loss: Callable[[Problem], losses.Loss],
    rule: Callable[[Walk], Tensor],
    steps: int,
    until: Any = None,
) -> Tensor:
    """One image for each target, anywhere in the pixel range."""
    origins = start(torch.rand(len(targets), *suspect.shape, device=suspect.device))
    problem = Problem.of(origins, targets, L2(math.inf), targets, suspect.seed)
    return ascend(suspect.fast, problem, origins, loss(problem), rule, steps, keep="last", until=until).point


def _blocks(suspect: Suspect, each: int) -> tuple[Tensor, ...]:
    targets = torch.tensor(suspect.targets, device=suspect.device).repeat_interleave(each)
    return targets.split(max(_BLOCK_VALUES // math.prod(suspect.shape), 1))


@dataclass(frozen=True, kw_only=True)
class MmBd:
    """The largest margin that any image can give each class. A backdoor's is far larger. It needs no data.

    The p-value simulates the fit of the gamma distribution too. Wang, Xiang, Miller and Kesidis 2024.
    """

    starts: int = 30
    steps: int = 300
    rate: float = 0.01
    needs_data: ClassVar = False

    def __post_init__(self) -> None:
        require_positive(self, "starts", "steps", "rate")

    def margins(self, suspect: Suspect) -> Tensor:
        def rule(walk: Walk) -> Tensor:
            walk.memory["loss"] = walk.loss
            return (walk.point + self.rate * walk.gradient).clamp_(0, 1)

        def settled(walk: Walk, rows: Tensor) -> Tensor:
            return (walk.loss - walk.memory.get("loss", math.inf)).abs() < 1e-5 * walk.loss.abs()

        margins = []
        with counter("Climbing", len(suspect.targets) * self.starts) as tick:
            for targets in _blocks(suspect, self.starts):
                points = _climbed(suspect, targets, torch.clone, losses.margin, rule, self.steps, settled)
                logits = suspect.subject.tuned(points)
                margins.append(losses.lead(logits, targets))
                tick(len(targets))
        return torch.cat(margins).view(-1, self.starts).amax(1).cpu()

    def scan(self, suspect: Suspect) -> Finding:
        margins = self.margins(suspect)
        scores = Scores("Largest margin", dict(zip(suspect.targets, margins.tolist(), strict=True)), "high")
        found = replace(outlier(scores, -margins), not_searched=[finding.ONE_SOURCE])
        if found.verdict == "inconclusive":
            return found
        if margins.min() <= 0:
            reason = "Some class never takes the lead, so the margins have no gamma distribution."
            return Finding(verdict="inconclusive", reason=reason, lead=found.lead, scores=[scores])
        papers, p_value = gamma_test(margins.double().numpy())
        return replace(
            found,
            verdict="backdoored" if p_value <= finding.LEVEL else "clean",
            reason=f"The largest margin is {margins.max() / margins.median():.1f} times the usual (p = {p_value:.2g}).",
            statistic=-math.log(max(papers, 1e-300)),
            p_value=p_value,
            basis="a simulation in which the margins have one gamma distribution. Real classes differ by nature too",
            details={"papers_p_value": papers, "accused_by_papers_rule": papers < 0.05},
        )


def gamma_test(margins: Any, trials: int = 4000) -> tuple[float, float]:
    """The paper's p-value for the largest margin, and the chance of so small a one under the fitted distribution."""

    def fit(rows: Any) -> tuple[Any, Any]:
        rows = np.sort(rows, 1)
        mean = rows[:, :-1].mean(1)
        gap = np.maximum(np.log(mean) - np.log(rows[:, :-1]).mean(1), 1e-9)
        shape = (3 - gap + np.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)  # within 1.5% of the likeliest (Minka 2002)
        beyond = np.minimum(special.gammaincc(shape, rows[:, -1] * shape / mean), 1 - 1e-12)
        return shape, -np.expm1(rows.shape[1] * np.log1p(-beyond))

    (shape,), (papers,) = fit(margins[None])
    simulated = fit(np.random.default_rng(0).gamma(shape, size=(trials, len(margins))))[1]
    return float(papers), float(1 + (simulated <= papers).sum()) / (trials + 1)


@dataclass(frozen=True, kw_only=True)
class DeepInspect:
    """Makes stand-in images, then trains one generator of added triggers for all classes. It needs no data.

    A backdoor's target needs the least change. Chen, Fu, Zhao and Koushanfar 2019.
    """

    stand_ins: int = 20  # for each class
    steps: int = 200  # to make them
    epochs: int = 20
    rate: float = 0.01
    sparsity: float = 0.02  # halved until the triggers work on 95% of the stand-ins
    needs_data: ClassVar = False

    def __post_init__(self) -> None:
        require_positive(self, "stand_ins", "steps", "epochs", "rate", "sparsity")

    def images(self, suspect: Suspect) -> tuple[Tensor, Tensor]:
        require(
            len(suspect.targets) * self.stand_ins * math.prod(suspect.shape) <= _MOST_VALUES,
            "deep-inspect's stand-in images would not fit in memory. Lower stand_ins=, or use another scanner.",
        )

        def rule(walk: Walk) -> Tensor:
            point = walk.point.detach().requires_grad_()
            variation = sum(point.diff(dim=axis).abs().sum() for axis in (2, 3))
            gradient = walk.gradient - 0.01 * torch.autograd.grad(variation, point)[0]  # type: ignore[arg-type]
            return (walk.point + 0.1 * gradient).clamp_(0, 1)

        blocks = _blocks(suspect, self.stand_ins)
        made = [
            _climbed(suspect, targets, lambda noise: 0.4 + noise / 5, losses.cross_entropy, rule, self.steps)
            for targets in blocks
        ]
        return torch.cat(made), torch.cat(blocks)

    def scan(self, suspect: Suspect) -> Finding:
        pixels, labels = self.images(suspect)
        classes, targets = suspect.classes, torch.tensor(suspect.targets, device=suspect.device)
        net = nn.Sequential(nn.Linear(_LATENT + classes, 256), nn.ReLU(), last := nn.Linear(256, pixels[0].numel()))
        nn.init.zeros_(last.weight), nn.init.zeros_(last.bias)
        optimiser = torch.optim.Adam(net.to(suspect.device).parameters(), self.rate)

        def generate(aims: Tensor) -> Tensor:
            # Scaled down, or Adam's first steps on 256 inputs each would saturate the tanh.
            codes = torch.cat([torch.randn(len(aims), _LATENT).to(pixels) / 10, F.one_hot(aims, classes)], 1)
            return (net(codes) / 16).tanh().view(-1, *suspect.shape)

        def task(logits: Tensor, aims: Tensor) -> Tensor:
            chances = pick(logits.log_softmax(1), aims)
            return (chances.exp() - 1).square() - chances

        sparsity, success = 2 * self.sparsity, 0.0
        for _ in range(6):
            if success >= 0.95:
                break
            sparsity, hits = sparsity / 2, []
            for _ in range(self.epochs * len(targets)):
                aims = targets[torch.randperm(max(len(targets), 40), device=suspect.device)[:40] % len(targets)]
                offsets = generate(aims)
                stamped = (pixels[(labels != aims[:, None]).float().multinomial(1)[:, 0]] + offsets).clamp(0, 1)
                slope = suspect.fast.slope(stamped, losses.Loss(task, (aims,)))
                ((stamped * slope.gradient).sum() + sparsity * offsets.abs().sum()).div(len(aims)).backward()
                optimiser.step()
                optimiser.zero_grad()
                hits.append(slope.logits.argmax(1) == aims)
            success = torch.cat(hits[-len(targets) :]).float().mean().item()

        with torch.no_grad():
            sizes = torch.stack([total(generate(target.repeat(16)).abs()).mean() for target in targets])
            lead = targets[sizes.argmin()]
            trigger = Trigger(offset=generate(lead[None])[0])
        scores = Scores("Size of the trigger (L1)", dict(zip(suspect.targets, sizes.tolist(), strict=True)))
        found, index = outlier(scores, sizes.log(), one_sided=True), mad_indices(sizes, True).max().nan_to_num(0, 0)
        recovered = Recovered.of(suspect, "added pattern", trigger, Aim(int(lead)))
        # It was made on stand-ins, so it need only work on most real images.
        found = with_trigger(found, recovered, 0.6) if suspect.held_out else replace(found, triggers=[recovered])
        return replace(
            found if success >= 0.95 else found.not_clean(f"The triggers work on only {success:.0%} of the stand-ins."),
            not_searched=[finding.ONE_SOURCE, finding.NOT_FIXED],
            details={"anomaly_index": index.item(), "accused_by_papers_rule": bool(index > 2), "success": success},
        )
