"""The report of `plant`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor

from stockade.backdoors.planting import Poisoned
from stockade.backdoors.trigger import Aim, Trigger
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.reports.backdoors import effect, write_triggers
from stockade.reports.examples import write_images
from stockade.reports.report import NOT_JSON, Report, Writers
from stockade.reports.robustness import percent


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
            report.warnings.append(
                "The backdoor has not taken well, so a defence would look better than it is. "
                "Raise its rate or strength, or --epochs."
            )
        return report

    def writers(self) -> Writers:
        return {
            "poisoned.npz": self._write_data,
            "trigger.safetensors": partial(write_triggers, {"": self.trigger}),
            "model": self.model and partial(self.save_model, self.model),
        }

    def _write_data(self, path: Path) -> None:
        data = self.data
        assert data.labels is not None
        columns = {"labels": data.labels.numpy(), "indices": data.indices.numpy(), "poisoned": self.poisoned}
        write_images(path, columns, data, (chunk.store[chunk.rows] for chunk in data.chunks()), data.store.dtype)
