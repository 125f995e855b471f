"""The report of `audit` and of `attack`."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from stockade.auditing.cam import Heat
from stockade.core.images import Images
from stockade.core.numbers import format_eps
from stockade.core.statistics import wilson_interval
from stockade.core.tally import Tally
from stockade.core.threats import Threat
from stockade.reports.examples import write_npz, write_pngs
from stockade.reports.report import NOT_JSON, Report, Writers

NEAR_CHANCE = "Clean accuracy is about what guessing gives"  # how that warning begins


@dataclass(kw_only=True, repr=False, eq=False)
class RobustnessReport(Report):
    """With several budgets, `curve` has them all and the other fields describe the largest."""

    finished: bool
    norm: str
    eps: float | None
    images: int
    clean_correct: int
    robust_correct: int
    clean_accuracy: float
    robust_accuracy: float  # an upper bound: a stronger attack could only lower it
    clean_interval: tuple[float, float]
    robust_interval: tuple[float, float]
    curve: list[dict[str, Any]]
    per_class: list[dict[str, Any]]
    broken_in_8_bits: int  # adversarial examples that still work when saved as PNG
    median_distance: float | None  # of the adversarial examples
    mean_clean_accuracy: float | None = None  # these two are over a random model's draws
    mean_robust_accuracy: float | None = None
    target: int | None = None
    target_hits: int | None = None
    min_robust: float | None = None
    comparable_with_robustbench: bool = False
    guards: dict[str, Any] | None = None
    forward_passes: int
    backward_passes: int
    tried: list[dict[str, Any]]
    checks: list[dict[str, Any]]
    not_tried: list[str]
    misclassified: list[int]  # indices of the images that were wrong without any attack
    tally: Tally = field(metadata=NOT_JSON)
    activation_maps: Heat | None = field(default=None, metadata=NOT_JSON)
    png: bool = field(default=False, metadata=NOT_JSON)

    template: ClassVar = "robustness.html"
    outputs: ClassVar = ("adversarial.npz", "adversarial-png")

    @property
    def adversarial_indices(self) -> Tensor:
        """The index, in the whole input, of each correct image that was broken."""
        return self.tally.images.indices[self.tally.broken_positions]

    @property
    def adversarial_images(self) -> Tensor:
        """Their adversarial examples, as NCHW floats. This reads all of them into memory."""
        return self.tally.examples(self.tally.broken_positions)

    def lines(self) -> list[str]:
        return [
            f"  eps {format_eps(point['eps']):>8}: {point['robust_accuracy']:6.1%} ({point['robust_correct']:,})"
            for point in (self.curve if len(self.curve) > 1 else [])
        ]

    def writers(self) -> Writers:
        pngs = partial(write_pngs, self.tally) if self.png else None
        return {"adversarial.npz": partial(write_npz, self.tally), "adversarial-png": pngs}


def figures(tally: Tally, random: bool) -> dict[str, Any]:
    """The fields of a RobustnessReport that follow from the tally alone."""
    images, clean = tally.count(tally.examined), tally.count(tally.correct)
    curve = []
    for number, threat in enumerate(tally.threats):
        robust = tally.count(tally.robust(number))
        rates = {"robust_accuracy": robust / images, "robust_interval": wilson_interval(robust, images)}
        curve.append({"eps": threat.eps if threat.bounded else None, "robust_correct": robust, **rates})
    distances = tally.distances[tally.broken_positions]
    return {
        **curve[0],
        "curve": curve[::-1],
        "finished": tally.finished,
        "norm": tally.threats[0].norm,
        "images": images,
        "clean_correct": clean,
        "clean_accuracy": clean / images,
        "clean_interval": wilson_interval(clean, images),
        "mean_clean_accuracy": tally.clean_accuracy[tally.examined].double().mean().item() if random else None,
        "mean_robust_accuracy": tally.accuracy[tally.examined].double().mean().item() if random else None,
        "per_class": _per_class(tally),
        "broken_in_8_bits": tally.count(tally.broken_in_8_bits),
        "median_distance": distances.median().item() if len(distances) else None,
        "misclassified": tally.images.indices[tally.examined & ~tally.correct].tolist(),
        "tally": tally,
    }


def ignoring_figures(report: RobustnessReport, broken: int) -> dict[str, Any]:
    """How a guarded model fares against an attack on the bare one."""
    left = report.clean_correct - broken
    rates = {"ignoring_accuracy": left / report.images, "ignoring_interval": wilson_interval(left, report.images)}
    return {"ignoring_correct": left, **rates}


def _per_class(tally: Tally) -> list[dict[str, Any]]:
    rows = by_class(tally.images, tally.examined, clean_correct=tally.correct, robust_correct=tally.robust())
    return [row | {"robust_interval": wilson_interval(row["robust_correct"], row["images"])} for row in rows]


def by_class(images: Images, counted: Tensor, **groups: Tensor) -> list[dict[str, Any]]:
    """For each class that has `counted` images: how many, and how many of those are in each group."""
    assert images.labels is not None
    classes = int(images.labels.max()) + 1
    counts = {
        name: images.labels[counted & group].bincount(minlength=classes).tolist()
        for name, group in ({"images": counted} | groups).items()
    }
    return [
        {"class": label, "name": images.class_name(label)} | {name: column[label] for name, column in counts.items()}
        for label in range(classes)
        if counts["images"][label]
    ]


def percent(rate: float) -> str:
    """One decimal, but never rounded to none or all unless it is."""
    return f"{min(max(rate, 0.001), 0.999) if 0 < rate < 1 else rate:.1%}"


def power(threat: Threat) -> str:
    """What the attacker may do, to follow the words "an attacker who may"."""
    eps = format_eps(threat.eps)
    return {
        "linf": f"change each pixel value by up to {eps} of its range",
        "l2": f"change an image by an L2 (straight-line) distance of up to {eps}",
        "l1": f"change an image's pixel values by up to {eps} in total (L1)",
        "l0": f"change up to {eps} of an image's pixels",
    }[threat.norm]


def finding(tally: Tally, attack: str | None) -> str:
    """`attack` names the one attack that ran, or is None for an audit."""
    images, threat = tally.count(tally.examined), tally.threats[0]
    clean, robust = (tally.count(flags) for flags in (tally.correct, tally.robust()))
    opening = f"The model gets {percent(clean / images)} of {images:,} image{'s' * (images != 1)} right"
    left = percent(robust / images)
    if attack is None:
        result = f"and an attacker who may {power(threat)} leaves it at most {left}"
    elif threat.bounded:
        result = f"and {left} under {attack}, when that may {power(threat)}"
    else:
        distances = tally.distances[tally.broken_positions]
        cost = f", which needed a median {threat} change of {distances.median():.4g}" if len(distances) else ""
        result = f"and {left} under {attack}{cost}"
    return f"{'' if tally.finished else 'Unfinished: '}{opening}, {result}."
