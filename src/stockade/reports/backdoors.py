"""The reports of `scan` and `repair`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor
lazy from safetensors.torch import save

from stockade.backdoors.finding import Finding, Verdict
from stockade.backdoors.trigger import Aim, Trigger
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.statistics import wilson_interval
from stockade.reports.report import NOT_JSON, Report, Writers
from stockade.reports.robustness import percent

# Against labels; against the original's answers; or whether an encoder keeps each image's nearest neighbour near.
Measure = Literal["accuracy", "agreement", "neighbours"]


def effect(aim: Aim, images: Images) -> str:
    """What a trigger does, to follow "that"."""
    if aim.alike:
        return "gives all images the same features"
    victims = "images" if aim.source is None else f"images of {images.class_name(aim.source)}"
    if aim.target is None:
        return f"sends {victims} to {'the next class' if aim.to_next else 'wrong classes'}"
    return f"sends {victims} to {images.class_name(aim.target)}"


def write_triggers(triggers: dict[str, Trigger], path: Path) -> None:
    tensors = {f"{prefix}{name}": part for prefix, one in triggers.items() for name, part in one.tensors().items()}
    path.write_bytes(save(tensors))


@dataclass(kw_only=True, repr=False, eq=False)
class ScanReport(Report):
    verdict: Verdict
    target: int | None
    reason: str
    p_value: float | None
    false_alarm_rate: float | None
    false_alarm_basis: str
    calibrated: bool
    scores: list[dict[str, Any]]
    recovered: list[dict[str, Any]]
    not_searched: list[str]
    details: dict[str, Any]
    triggers: list[Trigger] = field(metadata=NOT_JSON)  # those of `recovered`, as functions of images
    example: Tensor | None = field(metadata=NOT_JSON)
    class_name: Callable[[int], str] = field(metadata=NOT_JSON)

    template: ClassVar = "scan.html"
    outputs: ClassVar = ("triggers.safetensors",)

    @classmethod
    def of(cls, found: Finding, images: Images, example: Tensor | None) -> Self:
        opening = {
            "backdoored": f"The model holds a backdoor{f' that {effect(found.lead, images)}' if found.lead else ''}.",
            "clean": "No backdoor was found.",
            "inconclusive": "The scan is inconclusive.",
        }[found.verdict]
        rate = "unknown" if found.false_alarms is None else f"{found.false_alarms:.0%} only in theory"
        doubt = f"For a model like this one the false-alarm rate is {rate}. The calibration is from {found.basis}."
        return cls(
            command="scan",
            finding=f"{opening} {found.reason}",
            warnings=[doubt] if found.basis and not found.calibrated else [],
            settings={},
            verdict=found.verdict,
            target=found.target,
            reason=found.reason,
            p_value=found.p_value,
            false_alarm_rate=found.false_alarms,
            false_alarm_basis=found.basis,
            calibrated=found.calibrated,
            scores=[
                {
                    "name": scores.name,
                    "suspect": scores.suspect,
                    "classes": list(scores.values),
                    "values": [value if math.isfinite(value) else None for value in scores.values.values()],
                }
                for scores in found.scores
            ],
            recovered=[
                {"kind": one.kind, "target": one.aim.target, "source": one.aim.source, "hits": one.hits}
                | {"images": one.tries, "effect": effect(one.aim, images)}
                for one in found.triggers
            ],
            not_searched=list(found.not_searched),
            details=dict(found.details),
            triggers=[Trigger(**one.trigger.tensors()) for one in found.triggers],
            example=torch.full(images.shape, 0.5) if example is None else example.cpu(),
            class_name=images[:0].class_name,
        )

    def writers(self) -> Writers:
        numbered = {f"{number}.": trigger for number, trigger in enumerate(self.triggers)}
        return {"triggers.safetensors": partial(write_triggers, numbered) if numbered else None}

    def ranking(self, most: int = 15) -> list[tuple[str, list[float | None]]]:
        """The most suspect classes, with each of their scores."""
        columns = [dict(zip(one["classes"], one["values"], strict=True)) for one in self.scores]
        sign = -1 if self.scores[0]["suspect"] == "high" else 1
        order = sorted(columns[0], key=lambda target: sign * (columns[0][target] or 0))[:most]
        return [(self.class_name(target), [column.get(target) for column in columns]) for target in order]


@dataclass(kw_only=True, repr=False, eq=False)
class RepairReport(Report):
    """The accuracies are of held-out images that played no part in the repair, or in choosing its settings."""

    images: int
    labelled: bool
    measure: Measure  # what the accuracies are
    harmed: bool  # whether it fell so far that no gate passes
    correct_before: int
    correct_after: int
    accuracy_before: float | None
    accuracy_after: float | None
    change_interval: tuple[float, float] | None
    verdict: Verdict | None  # of the closing scan
    before: ScanReport | None  # where the repair used a scan
    after: ScanReport | None
    recovered: list[dict[str, Any]]  # how the first scan's triggers fare
    model: Model = field(metadata=NOT_JSON)
    save_model: Callable[[Model, Path], None] = field(metadata=NOT_JSON)

    template: ClassVar = "repair.html"
    outputs: ClassVar = ("model",)

    @classmethod
    def of(
        cls,
        right: Sequence[Tensor],
        measure: Measure,
        before: ScanReport | None,
        after: ScanReport | None,
        recovered: list[dict[str, Any]],
        **rest: Any,
    ) -> Self:
        """`right` says which held-out images were right before and after, if there are any."""
        count, correct = len(right[0]) if right else 0, [int(one.sum()) for one in right] or [0, 0]
        first, last = (one / count if count else None for one in correct)
        sentences, doubts = list[str](), list(after.warnings if after else ())
        labelled = measure == "accuracy"
        harmed, verdict = False, None if after is None else after.verdict
        if before:
            sentences.append(before.finding.removesuffix(f" {before.reason}").replace(" holds ", " held ", 1))
        sentences.append(
            {
                None: "The repaired model was not scanned.",
                "clean": "A scan of the repaired model finds none." if before else "The repaired model scans as clean.",
                "backdoored": "The repaired model still holds a backdoor.",
                "inconclusive": "The scan of the repaired model is inconclusive.",
            }[verdict]
        )
        if first is None or last is None:
            doubts.append("There were no images to measure accuracy on. Check it yourself, or give --test-data.")
        else:
            measured = {
                "accuracy": f"Accuracy went from {percent(first)} to {percent(last)} on",
                "agreement": f"It agrees with the original on {percent(last)} of",
                "neighbours": f"The nearest neighbour stays near for {percent(last)} of",
            }[measure]
            sentences.append(f"{measured} {count:,} held-out images.")
            # Many changed answers were wrong before too, so agreement may fall further than accuracy.
            harmed = last < first - (0.05 if labelled else 0.2)
            lost = f"{100 * (first - last):.1f} points of {'accuracy' if labelled else 'agreement'}"
            doubts += [f"The repair cost {lost}, which is too much. Give more images, or try another method."] * harmed
        if verdict == "backdoored":
            doubts.append("The repair failed. Do not use this model.")
        return cls(
            command="repair",
            finding=" ".join(sentences),
            warnings=doubts,
            images=count,
            labelled=labelled,
            measure=measure,
            harmed=harmed,
            correct_before=correct[0],
            correct_after=correct[1],
            accuracy_before=first,
            accuracy_after=last,
            change_interval=_change(*right) if count else None,
            verdict=verdict,
            before=before,
            after=after,
            recovered=recovered,
            **rest,
        )

    def writers(self) -> Writers:
        return {"model": partial(self.save_model, self.model)}


def _change(before: Tensor, after: Tensor) -> tuple[float, float]:
    """A 95% interval for the change in accuracy, from those of the images that were won and that were lost."""
    counts = int((after & ~before).sum()), int((before & ~after).sum())
    (won, lost), (gain, loss) = (
        (one / len(before) for one in counts),
        (wilson_interval(one, len(before)) for one in counts),
    )
    return won - lost - math.hypot(won - gain[0], loss[1] - lost), won - lost + math.hypot(
        gain[1] - won, lost - loss[0]
    )
