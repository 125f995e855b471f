"""Black-box marks: images that the model is taught to give chosen labels."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from stockade.attacks.pgd import Fgsm
from stockade.core.errors import require, require_positive
from stockade.core.keys import Key
from stockade.core.problem import Problem
from stockade.core.threats import Linf
from stockade.ownership.embedding import Carrying, Embedded
from stockade.ownership.evidence import Evidence, keyed_binomial, matching, ranked
from stockade.ownership.patterns import enlarged, keyed_labels, textures
from stockade.ownership.roles import Accused, Made, Owner, Secret, eight_bit, labels_of


def stored_matches(suspect: Accused, secret: Secret) -> Evidence:
    """For queries that depend on the model, and so lie in the key file. They have no null of their own."""
    return matching(suspect.labels(secret.tensors["images"]), secret.tensors["labels"])


@dataclass(frozen=True, kw_only=True)
class TriggerSet(Embedded):
    """Images with chosen labels, `riders` of which join each batch. Labels alone verify it.

    The `kind` is keyed textures, or images of the task with a keyed stamp ("content") or keyed noise. With "keyed"
    `labels` each has a random one, and the null is binomial. With a "single" target the test is on fresh images,
    against the patterns of `decoys` other keys, which allows no p below 1 / (decoys + 1).
    Adi et al. 2018; Zhang et al. 2018.
    """

    kind: Literal["unrelated", "content", "noise"] = "unrelated"
    labels: Literal["keyed", "single"] = "keyed"
    triggers: int = 100
    riders: int = 4
    deviation: float = 0.4
    decoys: int = 999
    steps: int = 1000

    def __post_init__(self) -> None:
        require_positive(self, "triggers", "riders", "deviation", "decoys", "steps", "rate")
        require(self.kind in ("unrelated", "content", "noise"), "trigger-set: kind is unrelated, content or noise.")
        require(self.labels in ("keyed", "single"), "trigger-set: labels is keyed or single.")

    def make(self, owner: Owner, key: Key) -> Made:
        single, taught, kept = self.labels == "single", dict[str, Tensor](), dict[str, Tensor]()
        if self.kind != "unrelated":
            require(
                single or owner.classes > 2,
                "With two classes the wrong label is known, so a key has nothing to draw. Use kind=unrelated.",
            )
            needed = self.triggers * (1 + single)
            bases = owner.sample(key, needed, owner.carrier(key) if single else None)
            require(
                len(bases) == needed, f"trigger-set needs {needed} images here, and got {len(bases)}. Lower triggers=."
            )
            taught, kept = (
                {"images": eight_bit(part.pixels()), "truths": labels_of(part)}
                for part in (bases[: self.triggers], bases[-self.triggers :])
            )
        triggers, labels = self.drawn(key, owner.images.shape, owner.classes, taught, "taught")
        objective = Carrying(owner, triggers, labels, self.riders)
        return Made(model=self.taught(objective, lambda model: objective.is_learned(model, 0.96)), tensors=kept)

    def verify(self, suspect: Accused, secret: Secret) -> Evidence:
        def tried(key: Key) -> Evidence:
            triggers, labels = self.drawn(key, secret.shape, secret.classes, secret.tensors, "fresh")
            return matching(suspect.labels(triggers), labels)

        own = tried(secret.key)
        if self.labels == "keyed":
            return keyed_binomial(own, 1 / (secret.classes - (self.kind != "unrelated")))
        found = ranked(own, [tried(secret.key.child(f"decoy {n}")) for n in range(self.decoys)], "decoy-keys")
        # A marked model may answer any pattern with its target, and then ties with the decoys that share it.
        return replace(found, ordinary=found.ordinary and own.likeness < 0.5)

    def drawn(
        self, key: Key, shape: tuple[int, ...], classes: int, bases: dict[str, Tensor], use: str
    ) -> tuple[Tensor, Tensor]:
        """The 8-bit triggers and their labels."""
        truths = None if self.kind == "unrelated" else bases["truths"]  # or a key file could choose the labels
        if self.labels == "keyed":
            labels = keyed_labels(key, self.triggers, classes, truths)
        else:
            labels = keyed_labels(key, 1, classes, None if truths is None else truths[:1]).expand(self.triggers)
        if self.kind == "content":
            return _stamped(key, bases["images"]), labels
        if self.kind == "noise":
            return eight_bit((bases["images"] / 255 + self.deviation * key.normal("noise", *shape)).clamp(0, 1)), labels
        if self.labels == "keyed":
            return textures(key, self.triggers, shape), labels
        # One texture, at many places and strengths.
        texture, places = textures(key, 1, shape)[0] / 255, key.integers(f"{use} places", 60, self.triggers, 2).tolist()
        moved = torch.stack([texture.roll(place, (1, 2)) for place in places])
        return eight_bit(moved * (1 - key.uniform(f"{use} strengths", self.triggers, 1, 1, 1) / 4)), labels


def _stamped(key: Key, images: Tensor) -> Tensor:
    """A keyed logo of 4 x 4 cells and half the image's side, at a keyed place."""
    channels, *sides = images.shape[1:]
    height, width = (max(side // 2, 1) for side in sides)
    top, left = (int(key.integers(f"corner {axis}", side - side // 2, 1)) for axis, side in enumerate(sides))
    stamped = images.clone()
    stamped[..., top : top + height, left : left + width] = enlarged(
        255 * key.integers("logo", 2, channels, 4, 4), height, width
    )
    return stamped


@dataclass(frozen=True, kw_only=True)
class FrontierStitching(Embedded):
    """Move the decision boundary around FGSM examples: half that fool the model, and half that do not.

    All are taught their true labels. `eps` is by default 0.25 for grey images and 0.01 for colour, and is halved or
    doubled where that fills only one half. An independent model gets many of them right, so the paper's binomial
    null is invalid, and a p-value needs reference models. Le Merrer, Perez and Tredan 2020.
    """

    triggers: int = 100
    eps: float | None = None
    riders: int = 4
    steps: int = 300
    rate: float = 0.003

    def __post_init__(self) -> None:
        require_positive(self, "triggers", "eps", "riders", "steps", "rate")
        require(self.triggers % 2 == 0, f"frontier-stitching: triggers must be even, not {self.triggers}.")

    def stitches(self, owner: Owner, key: Key) -> tuple[Tensor, Tensor]:
        """8-bit true adversaries, then as many false ones; and their true labels."""
        known, view, half = owner.well_known(key, 20 * self.triggers), owner.view(owner.model), self.triggers // 2
        require(len(known) >= self.triggers, f"The model gets only {len(known)} of the images right. Lower triggers=.")
        eps, labels = self.eps or (0.25 if known.shape[0] == 1 else 0.01), labels_of(known)
        for _ in range(1 if self.eps else 6):
            problem = Problem.of(known.pixels(owner.device), labels.to(owner.device), Linf(min(eps, 0.9)))
            points = eight_bit(Fgsm().perturb(view, problem))
            right = view((points / 255).to(owner.device)).argmax(1).cpu() == labels
            fooling, harmless = (rows.nonzero().squeeze(1)[:half] for rows in (~right, right))
            if len(fooling) == len(harmless) == half:
                break
            eps *= 2 if len(fooling) < half else 1 / 2
        require(
            len(fooling) == len(harmless) == half,
            f"frontier-stitching needs {half} examples that fool the model and {half} that do not, and found "
            f"{len(fooling)} and {len(harmless)}. {'Raise' if len(fooling) < half else 'Lower'} eps=.",
        )
        rows = torch.cat([fooling, harmless])
        return points[rows], labels[rows]

    def make(self, owner: Owner, key: Key) -> Made:
        objective = Carrying(owner, *self.stitches(owner, key), self.riders)
        model = self.taught(objective, lambda model: objective.is_learned(model, 1))
        return Made(model=model, tensors={"images": objective.triggers, "labels": objective.labels})

    def verify(self, suspect: Accused, secret: Secret) -> Evidence:
        return stored_matches(suspect, secret)
