"""What a defence against theft costs honest users."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stockade.core import catalogue
from stockade.core.guarded import Guarded
from stockade.core.images import Images
from stockade.extraction.oracle import Oracle


def is_against_theft(method: object) -> bool:
    listed = catalogue.id_of(method) in catalogue.ids("extraction-defence or monitor")
    return listed or hasattr(method, "respond") or hasattr(method, "watch")


def calibration_error(answers: Tensor, labels: Tensor, bins: int = 15) -> float:
    """The mean gap between confidence and accuracy, over equal bins of confidence (Guo et al. 2017)."""
    answered = answers.any(1)
    (confidences, classes), labels = answers[answered].max(1), labels[answered]
    places, gaps = (confidences * bins).long().clamp_max(bins - 1), (classes == labels).float() - confidences
    return gaps.new_zeros(bins).index_add_(0, places, gaps).abs().sum().item() / max(len(labels), 1)


@dataclass(frozen=True, eq=False)
class Costs:
    """The answers to honest images, without the guards and with them. A rejected image's answer is all zeros."""

    before: Tensor
    after: Tensor
    labels: Tensor | None
    milliseconds: tuple[float, float]  # for each image of a batch

    @classmethod
    def of(cls, model: Guarded, images: Images, device: torch.device) -> Costs:
        answers, times = [], []
        for oracle in (Oracle.of(model.unguarded(), device, outputs=model.readout.kind), Oracle.of(model, device)):
            oracle.about(images[:16])  # tuning is no part of the latency
            start = time.perf_counter()
            answers.append(oracle.about(images))
            times.append(1000 * (time.perf_counter() - start) / len(images))
        return cls(answers[0], answers[1], images.labels, (times[0], times[1]))

    def figures(self) -> dict[str, Any]:
        """A rejected image counts as wrong. It has no probabilities, so it is left out of the figures on those."""
        accepted = self.after.any(1)
        changes = (self.after - self.before)[accepted].abs().sum(1)
        figures: dict[str, Any] = {
            "images": len(self.after),
            "labels_changed": (accepted & (self.after.argmax(1) != self.before.argmax(1))).float().mean().item(),
            "distortion": changes.mean().nan_to_num().item(),
            "unchanged": (changes < 1e-4).float().mean().nan_to_num().item(),
        }
        for prefix, answers, milliseconds in zip(
            ("bare_", ""), (self.before, self.after), self.milliseconds, strict=True
        ):
            figures[f"{prefix}milliseconds"] = milliseconds
            if self.labels is not None:
                figures[f"{prefix}accuracy"] = (
                    ((answers.argmax(1) == self.labels) & answers.any(1)).float().mean().item()
                )
                figures[f"{prefix}calibration_error"] = calibration_error(answers, self.labels)
        return figures
