"""Adversarial training with PGD, and the losses that build on it."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from stockade.attacks import losses
from stockade.attacks.ascent import Until, ascend
from stockade.attacks.losses import Loss
from stockade.attacks.pgd import fixed_steps, near_start
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.problem import pick, without
from stockade.training.batch import Batch, divergence
from stockade.training.objectives.one_step import both
from stockade.training.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class Iterative:
    """The attack that most objectives share: `steps` steps of `step_size`, by default 2.5 eps/steps, in eval mode."""

    steps: int = 10
    step_size: float | None = None
    random_start: bool = True
    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")
    recipe: ClassVar = Recipe()

    def __post_init__(self) -> None:
        require_positive(self, "steps", "step_size")

    def start(self, batch: Batch) -> Tensor:
        return batch.threat.random_point(batch.clean, batch.noise) if self.random_start else batch.clean

    def loss(self, view: Classifier, batch: Batch) -> Loss:
        return batch.attack_loss

    def size(self, eps: float) -> float:
        return self.step_size or 2.5 * eps / max(self.steps, 2)

    def attack(self, view: Classifier, batch: Batch, until: Until | None = None, start: Tensor | None = None) -> Tensor:
        start, rule = self.start(batch) if start is None else start, fixed_steps(self.size(batch.threat.eps))
        return ascend(view, batch, start, self.loss(view, batch), rule, self.steps, keep="last", until=until).point

    def craft(self, model: nn.Module, batch: Batch) -> Any:
        return self.attack(batch.frozen(model), batch)

    def score(self, model: nn.Module, batch: Batch, crafted: Any) -> Tensor:
        return batch.cross_entropy(model(crafted)).mean()


@dataclass(frozen=True, kw_only=True)
class PgdAt(Iterative):
    """Cross-entropy on PGD examples: the baseline of robust training.

    The authors attacked in train `mode`, which is slower. Madry et al. 2018.
    """

    mode: Literal["eval", "train"] = "eval"

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.attack(batch.frozen(model) if self.mode == "eval" else batch.live(model), batch)


@dataclass(frozen=True, kw_only=True)
class Alp(Iterative):
    """Adversarial logit pairing: clean and attacked images should give the same logits. It gains little over pgd-at.

    (CE(x) + CE(x')) / 2 + weight * mean((z(x) - z(x'))^2). Kannan, Kurakin and Goodfellow 2018.
    """

    weight: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "weight", or_zero=True)

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        clean, attacked = both(model, batch.clean, crafted)
        fit = (batch.cross_entropy(clean) + batch.cross_entropy(attacked)).mean() / 2
        return fit + self.weight * (clean - attacked).square().mean()


@dataclass(frozen=True, kw_only=True)
class _NearStart(Iterative):
    beta: float = 6.0
    recipe: ClassVar = Recipe(weight_decay=2e-4)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "beta", or_zero=True)

    def start(self, batch: Batch) -> Tensor:
        return near_start(batch) if self.random_start else batch.clean


@dataclass(frozen=True, kw_only=True)
class Trades(_NearStart):
    """Be right on the clean image, and give the same answer near it. `beta` trades accuracy for robustness.

    CE(x) + beta * KL(p(x) || p(x')), where x' raises that KL. Zhang et al. 2019.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.random_start, "trades needs its random start: the KL has no gradient at the clean image.")

    def loss(self, view: Classifier, batch: Batch) -> Loss:
        return losses.kl_divergence(view(batch.clean))

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        clean, attacked = model(batch.clean), model(crafted)
        return (batch.cross_entropy(clean) + self.beta * divergence(clean, attacked)).mean()


@dataclass(frozen=True, kw_only=True)
class Mart(_NearStart):
    """Misclassification-aware training: the KL term counts most on images that are wrong even when clean.

    CE(x') - log(1 - p_rival(x')) + beta * (1 - p_y(x)) * KL(p(x) || p(x')). Wang et al. 2020.
    """

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        clean, attacked = model(batch.clean), model(crafted)
        rival = without(attacked.softmax(1), batch.labels).amax(1)
        doubt = 1 - pick(clean.softmax(1), batch.labels)
        boosted = batch.cross_entropy(attacked) - (1.0001 - rival).log()
        return (boosted + self.beta * doubt * divergence(clean, attacked)).mean()


LossName = Literal["pgd-at", "trades", "mart"]


@dataclass(frozen=True, kw_only=True)
class AnyLoss:
    """For methods that change only the attack, and can serve pgd-at, trades or mart."""

    base: LossName = "pgd-at"
    beta: float = 6.0
    steps: int = 10
    step_size: float | None = None
    random_start: bool = True
    norms: ClassVar = Iterative.norms
    recipe: ClassVar = Recipe()

    def __post_init__(self) -> None:
        require(self.base in ("pgd-at", "trades", "mart"), f"base must be pgd-at, trades or mart, not {self.base!r}.")
        self.underlying()

    def underlying(self) -> Iterative:
        options: dict[str, Any] = {"steps": self.steps, "step_size": self.step_size, "random_start": self.random_start}
        if self.base == "pgd-at":
            return PgdAt(**options)
        return (Trades if self.base == "trades" else Mart)(beta=self.beta, **options)

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        return self.underlying().score(model, batch, crafted)
