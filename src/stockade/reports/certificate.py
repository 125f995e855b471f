"""The report of `certify`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from stockade.core.images import Images
from stockade.core.statistics import wilson_interval
from stockade.reports.report import Report
from stockade.reports.robustness import by_class, percent


@dataclass(frozen=True, kw_only=True, eq=False)
class Proof:
    """What a method has shown of each image, and the words for it."""

    correct: Tensor
    proved: Tensor
    power: str  # to follow "an attacker who may"
    basis: str
    subject: str = "The model"
    radii: Tensor | None = None  # below 0 where the image is wrong
    radius_name: str = "Size of the change (L2)"
    alpha: float | None = None
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()


@dataclass(kw_only=True, repr=False, eq=False)
class CertificateReport(Report):
    norm: str | None
    eps: float | None
    basis: str  # what the proof rests on
    images: int
    clean_correct: int
    certified_correct: int
    clean_accuracy: float
    certified_accuracy: float  # a lower bound on robust accuracy
    clean_interval: tuple[float, float]
    certified_interval: tuple[float, float]
    per_class: list[dict[str, Any]]
    certified: list[int]  # indices into the whole input
    min_robust: float | None = None
    radii: list[float | None] | None  # under smoothing and dpa, for each image; None where it is wrong or abstains
    radius_name: str
    alpha: float | None  # under smoothing, the chance that any one of those is wrong

    template: ClassVar = "certificate.html"

    @classmethod
    def of(cls, images: Images, proof: Proof, settings: dict[str, Any]) -> CertificateReport:
        correct, proved = proof.correct, proof.proved
        count, clean, certified = len(images), int(correct.sum()), int(proved.sum())
        return cls(
            command="certify",
            finding=f"{proof.subject} gets {percent(clean / count)} of {count:,} image{'s' * (count != 1)} right, and "
            f"it is proved that an attacker who may {proof.power} leaves it at least {percent(certified / count)}.",
            settings=settings,
            warnings=list(proof.warnings),
            norm=settings["norm"],
            eps=settings["eps"],
            basis=proof.basis,
            radii=None if proof.radii is None else [one if one >= 0 else None for one in proof.radii.tolist()],
            radius_name=proof.radius_name,
            alpha=proof.alpha,
            images=count,
            clean_correct=clean,
            certified_correct=certified,
            clean_accuracy=clean / count,
            certified_accuracy=certified / count,
            clean_interval=wilson_interval(clean, count),
            certified_interval=wilson_interval(certified, count),
            per_class=by_class(images, correct | True, clean_correct=correct, certified_correct=proved),
            certified=images.indices[proved].tolist(),
        )
