"""The two TrojanNet detectors. Wang, Zhang, Liu, Chen, Xiong and Wang 2020."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stockade.attacks.climbing import adam, adam_start
from stockade.attacks.losses import Loss, lead
from stockade.backdoors import finding
from stockade.backdoors.finding import Finding, Recovered, Scores, outlier
from stockade.backdoors.inversion import Inversion, State, Step, Style, arms_for, total
from stockade.backdoors.suspect import Suspect
from stockade.backdoors.trigger import Aim, Trigger
from stockade.core.classifier import Classifier, with_gradient_of
from stockade.core.errors import require, require_positive
from stockade.core.progress import counter
from stockade.core.threats import per_image, unit


class _Proximal(Style):
    """A mask and a pattern, both kept in [0, 1], on fixed images. The mask shrinks by a proximal step."""

    def start(self, suspect: Suspect, count: int) -> State:
        free = torch.full((count, 1, 1 + suspect.shape[0], *suspect.shape[1:]), 0.5, device=suspect.device)
        free[:, :, :1] = 0
        return {"free": free}

    def trigger(self, state: State) -> Trigger:
        return _made_of(state["free"])

    def slope(self, state: State, step: Step) -> Tensor:
        free = state["free"].detach().requires_grad_()
        return torch.autograd.grad((_made_of(free)(step.pixels) * step.gradient).sum(), free)[0]

    def move(self, state: State, change: Tensor, shrink: Tensor | float) -> None:
        free = state["free"] - change
        free[:, :, :1] -= shrink
        state["free"] = free.clamp_(0, 1)


def _made_of(free: Tensor) -> Trigger:
    return Trigger(mask=free[:, :, :1], pattern=free[:, :, 1:])


def _hinge(logits: Tensor, classes: Tensor, signs: Tensor, tau: Tensor) -> Tensor:
    return torch.maximum(signs * lead(logits, classes), -tau)


@dataclass(frozen=True, eq=False)
class Shortcut(_Proximal):
    """One of dl-tnd's searches. Each round starts afresh, with a new cost found by bisection."""

    options: DlTnd
    pixels: Tensor
    labels: Tensor
    universal: bool  # it breaks all classes but the arm's; or else it sends the arm's own image to that class

    def __post_init__(self) -> None:
        vars(self).update(images=len(self.pixels) if self.universal else 1, batches=self.options.steps)

    def start(self, suspect: Suspect, count: int) -> State:
        state = super().start(suspect, count)
        zeros = state["free"].new_zeros(count)
        state |= {"low": zeros, "high": zeros + 0.5, "best_size": zeros + math.inf, "success": zeros}
        return state | {"best": state["free"].clone(), "fresh": state["free"].clone()} | adam_start(state["free"])

    def sample(self, suspect: Suspect, state: State) -> tuple[Tensor, Tensor]:
        arms = len(state["target"])
        rows = torch.arange(self.images, device=suspect.device).expand(arms, -1) if self.universal else state["image"]
        return self.pixels[rows], self.labels[rows]

    def _wishes(self, state: State, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each image a class, and 1 if it is to lose its lead or -1 if it is to have it."""
        targets = state["target"][:, None].expand_as(labels)
        return (labels, torch.where(labels == targets, -1, 1)) if self.universal else (targets, 0 * labels - 1)

    def loss(self, state: State, labels: Tensor) -> Loss:
        classes, signs = (part.flatten() for part in self._wishes(state, labels))
        return Loss(_hinge, (classes, signs, torch.full(signs.shape, self.options.tau, device=signs.device)))

    def hits(self, state: State, step: Step) -> Tensor:
        classes, signs = self._wishes(state, step.labels)
        return (step.logits.argmax(2) == classes) == (signs < 0)

    def update(self, state: State, step: Step) -> None:
        rate, cost = self.options.rate, per_image((state["low"] + state["high"]) / 2, state["free"])
        state["success"] = self.hits(state, step).float().mean(1)
        change = adam(state, self.slope(state, step), rate, (0.9, 0.999))
        # The paper's proximal gradient. Adam would move all of the mask alike, and shrinking could pick nothing out.
        change[:, :, :1] = rate * unit(state["mean"][:, :, :1], math.inf)
        self.move(state, change, rate * cost)

    def review(self, state: State, success: Tensor) -> None:
        free, cost, works = state["free"], (state["low"] + state["high"]) / 2, state["success"] >= 0.7
        size = total(free[:, :, :1]).where(works, math.inf)
        better = size <= state["best_size"]  # until one works, the latest
        state["best"] = free.where(per_image(better, free), state["best"])
        state["best_size"] = size.where(better, state["best_size"])
        state["low"], state["high"] = cost.where(works, state["low"]), state["high"].where(works, cost)
        state.update(adam_start(free), free=state["fresh"].clone())

    def result(self, state: State) -> Trigger:
        return _made_of(state["best"])


@dataclass(frozen=True, kw_only=True)
class DlTnd:
    """Whether a trigger that breaks all classes but one takes the same shortcut as triggers aimed at that class.

    The score is a quantile of the cosines between their features. One image a class is enough. The authors
    take images=50,costs=8,steps=100. Wang et al. 2020.
    """

    images: int = 20
    costs: int = 4
    steps: int = 40
    rate: float = 0.2
    tau: float = 15
    quantile: float = 0.25
    layer: str | None = None

    def __post_init__(self) -> None:
        require_positive(self, "images", "costs", "steps", "rate", "tau")
        require(0 <= self.quantile <= 1, f"dl-tnd: the quantile lies between 0 and 1, not {self.quantile}.")

    def scan(self, suspect: Suspect) -> Finding:
        hidden, labels = suspect.hidden(self.layer), suspect.labels
        earlier = (labels[:, None] == labels).tril().sum(1)  # so that the classes take turns
        chosen = earlier.argsort(stable=True)[: self.images]
        universal, own = (Shortcut(self, suspect.pixels[chosen], labels[chosen], kind) for kind in (True, False))
        scores, best = dict[int, float](), None
        arms = arms_for([Aim(target) for target in suspect.targets], suspect.device)
        with counter("Inverting", len(suspect.targets)) as tick:
            for block in Inversion.blocks(suspect, universal, arms):
                triggers = block.run(self.costs).triggers
                for arm, target in enumerate(block.state["target"].tolist()):
                    scores[target] = self._likeness(suspect, hidden, own, triggers[arm], target)
                    best = (triggers[arm], Aim(target)) if scores[target] == max(scores.values()) else best
                    tick(1)
        assert best is not None
        distances = (1 - torch.tensor(list(scores.values()))).clamp_min(1e-6).log()
        return replace(
            outlier(Scores("Cosine of the two shortcuts", scores, "high"), distances),
            triggers=[Recovered.of(suspect, "patch", *best)],
            not_searched=[finding.LARGE, finding.ONE_SOURCE, finding.NOT_FIXED],
        )

    def _likeness(self, suspect: Suspect, hidden: Classifier, own: Shortcut, shared: Trigger, target: int) -> float:
        rows = (own.labels != target).nonzero()
        arms, cosines = arms_for([Aim(target)] * len(rows), suspect.device) | {"image": rows}, []
        for block in Inversion.blocks(suspect, own, arms):
            pixels = own.pixels[block.state["image"]]
            stamped = block.run(self.costs).triggers(pixels)[:, 0]
            cosines.append(F.cosine_similarity(hidden(shared(pixels[:, 0])), hidden(stamped)))
        return torch.cat(cosines).quantile(self.quantile).item()


def onto_simplex(values: Tensor) -> Tensor:
    """The nearest rows that are never negative, and sum to 1."""
    sums = values.sort(1, descending=True).values.cumsum(1)
    cuts = (sums - 1) / torch.arange(1, values.shape[1] + 1, device=values.device)
    return (values - cuts.amax(1, keepdim=True)).clamp_min(0)


class _OpenLastRelu(TorchFunctionMode):
    """Counts the ReLUs of a pass, and lets gradients through the one numbered `last` as if it were not there."""

    def __init__(self, last: int = 0) -> None:
        super().__init__()
        self.last, self.count = last, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("relu", "relu_"):
            self.count += 1
            if self.count == self.last:
                return with_gradient_of(args[0].relu(), args[0])
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True, kw_only=True)
class DfTnd(_Proximal):
    """Excites the neurons that are easiest to excite, and sees which class gains. It needs no data.

    Its steps follow the gradient's sign, as in the authors' code, which takes 1,000. Wang et al. 2020.
    """

    starts: int = 10
    steps: int = 200
    rate: float = 0.1
    sparsity: float = 1e-3
    layer: str | None = None
    images: ClassVar = 1  # type: ignore[misc]
    needs_data: ClassVar = False

    def __post_init__(self) -> None:
        require_positive(self, "starts", "steps", "rate")
        require_positive(self, "sparsity", or_zero=True)

    def sample(self, suspect: Suspect, state: State) -> tuple[Tensor, Tensor]:
        return state["pixels"], state["target"][:, None]

    def loss(self, state: State, labels: Tensor) -> Loss:
        return Loss(lambda features, weights: -(features * weights).sum(1), (state["weights"],))

    def update(self, state: State, step: Step) -> None:
        self.move(state, self.rate * self.slope(state, step).sign(), self.rate * self.sparsity)
        state["weights"] = onto_simplex(state["weights"] + self.rate * step.logits[:, 0].sign())

    def scan(self, suspect: Suspect) -> Finding:
        hidden, pixels = suspect.hidden(self.layer), torch.rand(self.starts, *suspect.shape, device=suspect.device)
        with _OpenLastRelu() as relus:
            width = hidden(pixels[:1]).shape[1]

        def opened(points: Tensor) -> Tensor:
            with _OpenLastRelu(relus.count):
                return hidden.forward(points)

        arms = arms_for([Aim(None)] * self.starts, suspect.device)
        arms |= {"pixels": pixels[:, None], "weights": pixels.new_full((self.starts, width), 1 / width)}
        with counter("Exciting", self.starts * self.steps) as tick:
            blocks = Inversion.blocks(suspect, self, arms, model=replace(hidden, forward=opened))
            excited = torch.cat([block.run(self.steps, tick).triggers(block.state["pixels"]) for block in blocks])
        gains = (suspect.subject.tuned(excited[:, 0]) - suspect.subject.tuned(pixels)).mean(0)[suspect.targets]
        scores = Scores("Gain in the logit", dict(zip(suspect.targets, gains.tolist(), strict=True)), "high")
        return replace(outlier(scores, -gains), not_searched=[finding.ONE_SOURCE])
