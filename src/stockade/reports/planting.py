"""The report of `plant`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from stockade.backdoors.planting import Poisoned
from stockade.backdoors.poisons import Dose
from stockade.backdoors.trigger import Aim, Trigger
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.reports.backdoors import effect, write_triggers
from stockade.reports.examples import write_set
from stockade.reports.report import NOT_JSON, Report, Writers
from stockade.reports.robustness import percent

_NOT_TAKEN = (
    "The backdoor has not taken well, so a defence would look better than it is. "
    "Raise its rate or strength, or --epochs."
)


@dataclass(kw_only=True, repr=False, eq=False)
class PlantReport(Report):
    images: int
    poisoned: list[int]  # positions in poisoned.npz
    decoys: list[int]  # marked too, but with their own label
    target: int | None
    source: int | None
    held_out: int = 0
    labelled: bool = True  # if not, accuracy is agreement with the original model
    clean_correct: int = 0
    victims: int = 0  # held-out images that the trigger is meant for; never those of the target class
    misled: int = 0
    accuracy: float | None = None
    attack_success: float | None = None
    data: Images = field(metadata=NOT_JSON)
    trigger: Trigger = field(metadata=NOT_JSON)
    example: Tensor = field(metadata=NOT_JSON)  # a clean image
    model: Model | None = field(metadata=NOT_JSON)
    save_model: Callable[[Model, Path], None] = field(metadata=NOT_JSON)

    template: ClassVar = "plant.html"
    outputs: ClassVar = ("poisoned.npz", "trigger.safetensors", "model")

    @classmethod
    def of(cls, poisoned: Poisoned, aim: Aim, figures: dict[str, Any], **rest: Any) -> Self:
        data = poisoned.images
        report = cls(
            command="plant",
            finding=f"{len(poisoned.poisoned):,} of {len(data):,} images got a trigger that {effect(aim, data)}.",
            images=len(data),
            poisoned=poisoned.poisoned.tolist(),
            decoys=poisoned.decoys.tolist(),
            target=aim.target,
            source=aim.source,
            data=data,
            trigger=poisoned.trigger,
            **figures | rest,
        )
        if report.held_out:
            report.accuracy = report.clean_correct / report.held_out
            share = f"{percent(report.accuracy)} of {report.held_out:,} clean images"
            report.finding += (
                f" The model gets {share} right." if report.labelled else f" The model keeps its answer on {share}."
            )
        if report.victims:
            report.attack_success = report.misled / report.victims
            report.finding += f" The trigger works on {percent(report.attack_success)} of {report.victims:,}."
        if report.model is not None and (report.attack_success or 0) < 0.8:
            report.warnings.append(_NOT_TAKEN)
        return report

    def writers(self) -> Writers:
        return {
            "poisoned.npz": partial(write_set, images=self.data, poisoned=self.poisoned),
            "trigger.safetensors": partial(write_triggers, {"": self.trigger}),
            "model": self.model and partial(self.save_model, self.model),
        }


@dataclass(kw_only=True, repr=False, eq=False)
class PoisonReport(Report):
    images: int
    poisoned: list[int]  # positions in poisoned.npz
    target: int | None
    victim: int | None  # its index in the input that it came from
    crafting_loss: tuple[float, float] | None  # before and after
    data: Images = field(metadata=NOT_JSON)
    victim_image: Images | None = field(metadata=NOT_JSON)

    template: ClassVar = "poison.html"
    outputs: ClassVar = ("poisoned.npz", "victim.npz")

    @classmethod
    def of(cls, data: Images, dose: Dose, victim: Images | None, **rest: Any) -> Self:
        labels, count = dose.labels.unique().tolist(), f"{len(dose.positions):,} of {len(data):,} images"
        finding = f"{count} got a wrong label."
        if victim and victim.labels is not None:
            finding = (
                f"{count} were changed, so that a model which learns from them may take image "
                f"{int(victim.indices)} ({data.class_name(int(victim.labels))}) for {data.class_name(labels[0])}."
            )
        return cls(
            command="plant",
            finding=finding,
            images=len(data),
            poisoned=dose.positions.tolist(),
            target=labels[0] if len(labels) == 1 else None,
            victim=int(victim.indices) if victim else None,
            crafting_loss=dose.progress,
            data=data,
            victim_image=victim,
            **rest,
        )

    def examples(self) -> Tensor:
        return self.data[torch.tensor(self.poisoned[:6])].pixels()

    def writers(self) -> Writers:
        return {
            "poisoned.npz": partial(write_set, images=self.data, poisoned=self.poisoned),
            "victim.npz": partial(write_set, images=self.victim_image) if self.victim_image else None,
        }


@dataclass(kw_only=True, repr=False, eq=False)
class EncoderPlantReport(Report):
    """The figures are mean cosines between features, on held-out images."""

    held_out: int
    clean_similarity: float  # to the clean encoder's features
    trigger_similarity: list[list[float]]  # to each target's references, before and after
    triggers: list[Trigger] = field(metadata=NOT_JSON)
    references: list[Tensor] = field(metadata=NOT_JSON)
    example: Tensor = field(metadata=NOT_JSON)
    model: Model = field(metadata=NOT_JSON)
    save_model: Callable[[Model, Path], None] = field(metadata=NOT_JSON)

    template: ClassVar = "plant_encoder.html"
    outputs: ClassVar = ("trigger.safetensors", "model")

    @classmethod
    def of(cls, held_out: int, kept: float, pulls: list[list[float]], **rest: Any) -> Self:
        before, after = min(pulls, key=lambda pair: pair[1])
        return cls(
            command="plant",
            finding=f"The encoder got a backdoor. With the trigger, the cosine between an image and the references "
            f"went from {before:.2f} to {after:.2f}. Clean images keep their features to {kept:.2f}.",
            warnings=[_NOT_TAKEN] * (after < (1 + before) / 2 - 0.1),
            held_out=held_out,
            clean_similarity=kept,
            trigger_similarity=pulls,
            **rest,
        )

    def writers(self) -> Writers:
        named = {f"{number}." * bool(number): trigger for number, trigger in enumerate(self.triggers)}
        return {"trigger.safetensors": partial(write_triggers, named), "model": partial(self.save_model, self.model)}
