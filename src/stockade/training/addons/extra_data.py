"""Add-ons that fill part of each batch with images that a separate model has labelled."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stockade.core.borrowing import copy_of, reseed
from stockade.core.errors import require, require_positive
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.training import diffusion
from stockade.training.addons.weights import WeightAveraging
from stockade.training.course import Course
from stockade.training.loop import fit
from stockade.training.recipe import Recipe
from stockade.training.roles import Addon
from stockade.training.side_runs import train_plainly
from stockade.training.speed import Frozen, Speed


@dataclass(frozen=True, kw_only=True)
class SelfTraining(Addon):
    """Fill a `ratio` of each batch from --extra-data, labelled once by an ordinarily trained copy of the model.

    Any labels that came with those images are ignored. `per_class` keeps only the most confident of each class.
    Carmon et al. 2019; Alayrac et al. 2019.
    """

    ratio: float = 0.5
    per_class: int | None = None
    labeller_epochs: int | None = None

    def __post_init__(self) -> None:
        require(0 <= self.ratio < 1, f"The ratio of extra images must be at least 0 and below 1, not {self.ratio}.")
        require_positive(self, "per_class", "labeller_epochs")

    def prepare(self, model: Model, course: Course) -> Course:
        if not self.ratio:
            return course
        extra = self.unlabelled(course)
        labels, confidence = course.store.once("labels", lambda: self._label(model, course, extra))
        order = confidence.argsort(descending=True, stable=True)
        kept = torch.cat([order[labels[order] == label][: self.per_class] for label in labels.unique()]).sort().values
        require(len(kept) >= course.ranks.size, "There are fewer extra images than processes.")
        return replace(course, extra=replace(extra, labels=labels)[kept], extra_share=self.ratio)

    def unlabelled(self, course: Course) -> Images:
        assert course.extra is not None
        return course.extra

    def _label(self, model: Model, course: Course, extra: Images) -> tuple[Tensor, Tensor]:
        labeller = copy_of(model)
        train_plainly(labeller, course, "labeller", self.labeller_epochs)
        view = Frozen(labeller, course.images[:2].pixels(course.device), course.speed)()
        best = [view(chunk.pixels(course.device)).softmax(1).max(1) for chunk in extra.chunks()]
        return torch.cat([part.indices for part in best]).cpu(), torch.cat([part.values for part in best]).cpu()


@dataclass(frozen=True, kw_only=True)
class GeneratedData(SelfTraining):
    """self-training on `images` from a diffusion model, which first learns the training images for `epochs`.

    By default there are as many as real ones. Expect no gain from a generator trained briefly on a CPU.
    Ho, Jain and Abbeel 2020; Gowal et al. 2021.
    """

    ratio: float = 0.7
    images: int | None = None
    epochs: int | None = None
    width: int = 32
    sampling_steps: int = 50

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "images", "epochs", "sampling_steps")
        require(
            self.width > 0 and self.width % 8 == 0, f"generated-data: width must be a multiple of 8, not {self.width}."
        )

    def unlabelled(self, course: Course) -> Images:
        return Images.of(course.store.once("generated", lambda: self._generate(course)), None)

    def _generate(self, course: Course) -> Tensor:
        reseed(course.seed_for("generator"), course.device)
        network = diffusion.UNet(course.images.shape[0], self.width).to(course.device)
        epochs = self.epochs or course.recipe.epochs
        recipe = Recipe(epochs=epochs, optimiser="adam", rate=2e-4, drops=(), weight_decay=0, augment=False)
        averaged, speed = (WeightAveraging(decay=0.999),), Speed(bfloat16=course.speed.bfloat16)
        side = course.side_course("generator", diffusion.Denoising(), recipe, addons=averaged, speed=speed)
        fit(network, side, "Training the generator")

        ranks, count = course.ranks, self.images or len(course.images)
        reseed(course.seed_for("samples", ranks.rank), course.device)
        mine = len(range(ranks.rank, count, ranks.size))
        with speed.applied(course.device):
            samples = diffusion.generate(network, mine, course.images.shape, self.sampling_steps, course.device)
        return torch.cat(ranks.gather(samples))
