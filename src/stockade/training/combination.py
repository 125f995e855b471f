"""An objective with its add-ons and edits, and the combinations that make no sense."""

from collections.abc import Sequence
from dataclasses import dataclass

from stockade.core import catalogue
from stockade.core.errors import require
from stockade.training.edits import ModelEdit
from stockade.training.roles import Addon, Objective

_ROLES = "training-addon or model-edit"
_SIFTERS = ("trimmed-loss", "abl", "epic")
_MIXERS = ("cutout", "cutmix", "mixup")
# Pairs that are refused, and why.
_CLASHES = {
    **{
        ("atta", mixer): "it stores a perturbation for each image, and that add-on changes the image"
        for mixer in _MIXERS
    },
    **{
        ("mma", mixer): "it stores a distance for each image, and that add-on changes the image"
        for mixer in _MIXERS[1:]
    },
    ("yopo", "awp"): "it sums gradients over several passes, so there is no one loss to perturb the weights against",
    ("ibp", "cas"): "no interval bound passes the heads' choice of class",
    ("ibp", "feature-denoising"): "no interval bound passes the denoising blocks",
    ("llr", "cas"): "the heads' choice of class makes the loss jump, so it cannot be linear",
    **{("dverge", edit): "its members are copies of the bare network" for edit in catalogue.ids("model-edit")},
    **{
        (name, "cas"): "its heads learn from the labels, which this loss does not use"
        for name in ("ard", "rslad", "iad", "defensive-distillation")
    },
    **{
        (f"{name}-distillation", other): "it needs train mode, and the student runs in eval mode"
        for name in ("pooled-feature", "feature-map", "frequency")
        for other in ("cas", "contractive")
    },
    **{
        (sifter, other): "it judges each image by its own label, and that changes the images or the labels"
        for sifter in _SIFTERS
        for other in (*_MIXERS[1:], "self-training", "generated-data", "cas")
    },
    **{(sifter, "early-stopping"): "held-out labels may be poisoned too" for sifter in _SIFTERS},
    ("abl", "weight-averaging"): "the average would bring back what was unlearned",
    ("dverge", "parseval"): "that add-on is for one network",
    ("self-training", "generated-data"): "each fills the same share of the batch",
}


def resolve_parts(addons: Sequence[object]) -> list[object]:
    return [catalogue.resolve(addon, _ROLES, object) for addon in addons]


@dataclass(frozen=True)
class Combination:
    objective: Objective
    parts: tuple[object, ...]  # add-ons and edits; some are both

    @classmethod
    def of(cls, method: object, addons: Sequence[object], *, extra_data: bool, teachers: int) -> Combination:
        objective = catalogue.resolve(method, "objective or encoder-objective or private-objective", Objective)
        parts = resolve_parts(addons)
        for part in parts:
            require(isinstance(part, Addon | ModelEdit), f"{part!r} is no add-on. Give an id, or subclass Addon.")
        names = [catalogue.id_of(method) for method in (objective, *parts)]
        for name in names:
            require(names.count(name) == 1, f"{name} is given twice. Keep one.")
        if extra_data and "self-training" not in names:
            parts.append(catalogue.resolve("self-training", _ROLES, object))
            names.append("self-training")
        require(
            len(names) == 1 or not (hasattr(objective, "run") or hasattr(objective, "projecting")),
            f"{names[0]} takes no add-ons and no extra data.",
        )
        for (first, second), reason in _CLASHES.items():
            require(not {first, second} <= set(names), f"{first} cannot be combined with {second}: {reason}.")
        require(extra_data or "self-training" not in names, "self-training needs more images. Give --extra-data.")
        require(
            "gaussian-noise" not in names or not getattr(objective, "norms", ()),
            f"gaussian-noise cannot be combined with {names[0]}, whose attack would clip the noise. Use standard.",
        )
        combination = cls(objective, tuple(parts))
        use = combination.teacher
        require(use or not teachers, f"{names[0]} has no use for --teacher. Leave it out, or use a method like rslad.")
        require(
            teachers or use not in ("logits", "features"), f"{names[0]} needs a model to learn from. Give --teacher."
        )
        require(teachers <= 1 or use == "any", f"{names[0]} takes one --teacher, not {teachers}.")
        require(
            use == "features" or "class-mask" not in names,
            f"class-mask weighs features, so it needs a method like feature-map-distillation, not {names[0]}.",
        )
        return combination

    @property
    def teacher(self) -> str | None:
        """What the objective takes: one teacher's "logits" or "features", an "optional" one, or "any" number."""
        return getattr(self.objective, "teacher", None)

    @property
    def addons(self) -> tuple[Addon, ...]:
        """Averaging goes last, so that it sees the weights as the others leave them."""
        addons = (part for part in self.parts if isinstance(part, Addon))
        return tuple(sorted(addons, key=lambda addon: catalogue.id_of(addon) == "weight-averaging"))

    @property
    def edits(self) -> tuple[ModelEdit, ...]:
        return tuple(part for part in (*self.parts, self.objective) if isinstance(part, ModelEdit))
