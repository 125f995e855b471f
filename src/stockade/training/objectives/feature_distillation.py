"""A student keeps a robust teacher's features while it learns a new task from clean images. Qiu and Yi 2022."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from stockade.core.borrowing import in_eval_mode
from stockade.core.errors import require, require_positive
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.pooling import Features, Tap
from stockade.core.threats import TINY
from stockade.training.batch import Batch
from stockade.training.course import Course
from stockade.training.loop import fit
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe
from stockade.training.roles import Addon
from stockade.training.speed import Frozen, Speed

_MASK_IMAGES = 50_000  # at most; their features are held in memory


@dataclass(frozen=True, kw_only=True)
class FeatureDistillation(Standard):
    """CE(x) + alpha * mean((m * (phi_S(x) - phi_T(x)))^2), where m is 1 or the class mask.

    With `frozen`, the default for a trained student, it runs in eval mode, so that the distance starts at 0.
    """

    alpha: float = 500.0
    layer: str | None = None
    frozen: bool | None = None
    teacher: ClassVar = "features"
    # A trained student gets a tenth of this rate. Adam copes with the wide range of alpha.
    recipe: ClassVar = Recipe(epochs=15, optimiser="adam", rate=0.03, schedule="triangle", peak=0.1, weight_decay=0)

    def __post_init__(self) -> None:
        require_positive(self, "alpha", or_zero=True)

    def phi(self, features: Features) -> Tensor:
        return features.vector

    def summary(self, features: Features) -> Tensor:
        """What the mask's linear layer reads."""
        return features.vector

    def fitted(self, model: nn.Module, course: Course) -> Course:
        return replace(course, objective=replace(self, frozen=course.pretrained)) if self.frozen is None else course

    def prepare(self, model: Model, course: Course) -> Course:
        probe = course.images[:2].pixels(course.device)
        if isinstance(self, FeatureMapDistillation) and Tap.find(model, probe, self.layer).early:
            note = "A transformer has no last feature map, so its pooled features were distilled."
            pooled = PooledFeatureDistillation(**vars(self))
            return pooled.prepare(model, replace(course, objective=pooled, notes=(*course.notes, note)))
        pair = model, course.teachers[0]
        student, teacher = (_Reader(one, Tap.find(one, probe, self.layer), self.phi) for one in pair)
        with torch.no_grad():
            own, taught = (" x ".join(map(str, in_eval_mode(one)(probe).shape[1:])) for one in (student, teacher))
        require(
            own == taught,
            f"The student has {own} features and the teacher {taught}. Leave out --model to start from the teacher, "
            "or use a method that needs only its answers, such as rslad.",
        )
        prepared: dict[str, object] = {"tap": student.tap}
        for addon in course.addons:
            if isinstance(addon, ClassMask):
                prepared["mask"] = addon.fit(_Reader(teacher.model, teacher.tap, self.summary), course)
        tap = student.tap
        reads_head = tap.head and not (tap.linear or isinstance(self, FeatureMapDistillation))
        place = f"the input of the layer {str(tap.head).removeprefix('network.')}" if reads_head else tap
        note = f"The features come from {place}. To choose another, add the option layer=NAME to the method."
        return replace(course, teachers=(teacher,), prepared=prepared, notes=(*course.notes, note))

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        features = batch.prepared["tap"].read(model, crafted, in_eval_mode(model) if self.frozen else None)
        gaps = self.phi(features) - batch.teachers[0](crafted)
        # Squares are averaged over space first, which makes the mask's product cheap.
        squares = gaps.square().mean((2, 3)) if gaps.ndim == 4 else gaps.square()
        if "mask" in batch.prepared:
            squares = squares * batch.prepared["mask"][batch.labels].square()
        return batch.cross_entropy(features.output).mean() + self.alpha * squares.mean()


@dataclass(frozen=True, kw_only=True)
class PooledFeatureDistillation(FeatureDistillation):
    """Learn a new task while keeping the teacher's pooled features. No attack runs.

    CE(x) + alpha * mean((g_S - g_T)^2). `layer` names another map than the last. With `frozen`, the default for a
    trained student, batch norm keeps its statistics and dropout is off. Shafahi et al. 2020.
    """


@dataclass(frozen=True, kw_only=True)
class FeatureMapDistillation(FeatureDistillation):
    """As pooled-feature-distillation, on the whole map before pooling, which keeps its layout. Qiu and Yi 2022."""

    def phi(self, features: Features) -> Tensor:
        return features.map.float()

    def summary(self, features: Features) -> Tensor:
        return features.map.float().mean((2, 3))


@dataclass(frozen=True, kw_only=True)
class FrequencyDistillation(FeatureDistillation):
    """As pooled-feature-distillation, on the Fourier transform of the C pooled features.

    Without class-mask it is exactly that method with alpha times C / 2, by Parseval's theorem. Qiu and Yi 2022.
    """

    alpha: float = 10.0

    def phi(self, features: Features) -> Tensor:
        spectrum = torch.fft.fftshift(torch.fft.fft(features.vector, dim=1), dim=1)
        return torch.cat([spectrum.real, spectrum.imag], 1)

    def summary(self, features: Features) -> Tensor:
        return self.phi(features) / features.vector.shape[1] ** 0.5  # on the scale of the pooled features


class _Reader(nn.Module):
    """A model as the function from pixels to one form of its features."""

    def __init__(self, model: nn.Module, tap: Tap, form: Callable[[Features], Tensor]) -> None:
        super().__init__()
        self.model, self.tap, self.form = model, tap, form

    def forward(self, pixels: Tensor) -> Tensor:
        return self.form(self.tap.read(self.model, pixels))


@dataclass(frozen=True, kw_only=True)
class ClassMask(Addon):
    """For the feature methods: hold on most to the features that decide the image's class.

    The mask is that class's row in a linear layer, fitted first to the teacher's features of the new data. Its scale
    changes the effective alpha, unless `normalise` brings its root mean square to 1. Qiu and Yi 2022.
    """

    normalise: bool = False
    epochs: int = 30

    def __post_init__(self) -> None:
        require_positive(self, "epochs")

    def fit(self, summarise: nn.Module, course: Course) -> Tensor:
        """A row for each class."""
        images = course.images[:: -(-len(course.images) // _MASK_IMAGES)]
        view = Frozen(summarise, images[:2].pixels(course.device), Speed())()
        features = torch.cat([view(chunk.pixels(course.device)).cpu() for chunk in images.chunks()])
        layer = nn.Linear(features.shape[1], course.classes, device=course.device)
        for weight in layer.parameters():
            nn.init.zeros_(weight)
        recipe = Recipe(epochs=self.epochs, optimiser="adam", rate=1e-3, drops=(), weight_decay=0, augment=False)
        data = Images.of(features[:, :, None, None], images.labels)
        side = course.side_course("mask", Standard(), recipe, images=data, speed=Speed())
        fit(nn.Sequential(nn.Flatten(), layer), side, "Fitting the class mask")
        mask = layer.weight.detach()
        return mask / mask.square().mean().sqrt().clamp_min(TINY) if self.normalise else mask
