"""Fine-tuning a mark into a trained model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stockade.core.errors import require, require_positive
from stockade.core.model import Model
from stockade.ownership.roles import Owner
from stockade.training.batch import Batch, divergence
from stockade.training.objectives.many_steps import Iterative
from stockade.training.recipe import Recipe
from stockade.training.speed import Frozen

_ROUNDS = 3


@dataclass(frozen=True, eq=False)
class Keeping:
    """The task loss of every mark: answer as the unmarked model does, which costs less accuracy than the labels would.

    Under a threat half of each batch is attacked, and must still get the clean answer, so that a robust
    model stays robust.
    """

    owner: Owner

    def craft(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        pixels, half = batch.clean, len(batch) // 2
        if batch.threat.eps:
            part = Batch(pixels[:half], batch.labels[:half], batch.threat, batch.noise[:half])
            pixels = torch.cat([Iterative(steps=3).attack(batch.frozen(model), part), pixels[half:]])
        return pixels, batch.prepared["unmarked"](batch.clean)

    def score(self, model: nn.Module, batch: Batch, crafted: tuple[Tensor, Tensor]) -> Tensor:
        pixels, wanted = crafted
        return self.task_loss(model(pixels), wanted) + self.mark_loss(model, batch)

    def task_loss(self, logits: Tensor, wanted: Tensor) -> Tensor:
        return divergence(wanted, logits).mean()

    def mark_loss(self, model: nn.Module, batch: Batch) -> Tensor | float:
        return 0.0


class Riding(TorchFunctionMode):
    """Batch norm takes its statistics from the first `clean` rows alone, and applies them to the `riders` too.

    A mark that leaned on statistics of its own would fade as soon as a thief ran clean images through the model.
    Gan et al. 2023.
    """

    def __init__(self, clean: int, riders: int) -> None:
        super().__init__()
        self.sizes = [clean, riders]

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function is not F.batch_norm or not options["training"] or len(arguments[0]) != sum(self.sizes):
            return function(*arguments, **options)
        clean, riders = arguments[0].split(self.sizes)
        shape, across = (-1, *[1] * (clean.ndim - 2)), (0, *range(2, clean.ndim))
        mean = clean.mean(across, dtype=torch.float32).view(shape)
        scale = ((clean - mean).square().mean(across) + options["eps"]).rsqrt()
        scale = scale if options["weight"] is None else scale * options["weight"]
        shift = 0 if options["bias"] is None else options["bias"].view(shape)
        riders = (riders - mean) * scale.view(shape) + shift
        return torch.cat([function(clean, *arguments[1:], **options), riders.to(clean.dtype)])


@dataclass(frozen=True, eq=False)
class Carrying(Keeping):
    """A few triggers ride in each batch."""

    triggers: Tensor  # 8-bit
    labels: Tensor
    riders: int

    def drawn(self) -> tuple[Tensor, Tensor]:
        rows = torch.randperm(len(self.labels))[: self.riders]
        return (self.triggers[rows] / 255).to(self.owner.device), self.labels[rows].to(self.owner.device)

    def passed(self, model: nn.Module, pixels: Tensor, triggers: Tensor) -> tuple[Tensor, ...]:
        with Riding(len(pixels), len(triggers)):
            return model(torch.cat([pixels, triggers])).split([len(pixels), len(triggers)])

    def score(self, model: nn.Module, batch: Batch, crafted: tuple[Tensor, Tensor]) -> Tensor:
        (pixels, wanted), (triggers, labels) = crafted, self.drawn()
        clean, marked = self.passed(model, pixels, triggers)
        return torch.cat([divergence(wanted, clean), F.cross_entropy(marked, labels, reduction="none")]).mean()

    def is_learned(self, model: Model, share: float) -> bool:
        said = self.owner.view(model)((self.triggers / 255).to(self.owner.device)).argmax(1).cpu()
        return int((said == self.labels).sum()) >= share * len(said)


@dataclass(frozen=True, kw_only=True)
class Embedded:
    """A mark that is trained in, for `steps` batches of 64 at a peak `rate`, the share by which LAMB moves a tensor."""

    steps: int = 600
    rate: float = 0.005

    def __post_init__(self) -> None:
        require_positive(self, "steps", "rate")

    def taught(self, objective: Keeping, learned: Callable[[Model], bool] | None = None) -> Model:
        """A copy of the owner's model. The schedule is run again, twice at most, until it has `learned` the mark."""
        owner = objective.owner
        require(len(owner.images) >= 16, f"A watermark needs 16 images to learn from, and got {len(owner.images)}.")
        recipe = Recipe(batch_size=64, optimiser="lamb", rate=self.rate, schedule="triangle", peak=0.1, weight_decay=0)
        model, unmarked = owner.copy(), Frozen(owner.copy(), owner.probe, replace(owner.speed, bfloat16=False))()
        course: dict[str, Any] = {"budget": self.steps, "threat": owner.threat, "prepared": {"unmarked": unmarked}}
        for _ in range(_ROUNDS):
            owner.train(model, objective, recipe, **course)
            if learned is None or learned(model):
                break
        return model
