"""The report of `certify`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from stockade.core.images import Images
from stockade.core.statistics import wilson_interval
from stockade.core.threats import Threat
from stockade.reports.report import Report
from stockade.reports.robustness import by_class, percent, power


@dataclass(kw_only=True, repr=False, eq=False)
class CertificateReport(Report):
    norm: str
    eps: float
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
    radii: list[float | None] | None = None  # under smoothing, for each image; None where it is wrong or abstains
    alpha: float | None = None  # the chance that any one of those is wrong

    template: ClassVar = "certificate.html"

    @classmethod
    def of(
        cls, images: Images, correct: Tensor, proved: Tensor, threat: Threat, settings: dict[str, Any]
    ) -> "CertificateReport":
        count, clean, certified = len(images), int(correct.sum()), int(proved.sum())
        return cls(
            command="certify",
            finding=f"The model gets {percent(clean / count)} of {count:,} image{'s' * (count != 1)} right, and it is "
            f"proved that an attacker who may {power(threat)} leaves it at least {percent(certified / count)}.",
            settings=settings,
            norm=threat.norm,
            eps=threat.eps,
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

    def describe_smoothing(self, radii: Tensor, sigma: float, alpha: float) -> None:
        self.radii, self.alpha = [radius if radius >= 0 else None for radius in radii.tolist()], alpha
        self.finding = self.finding.replace("The model", f"Smoothed with noise of {sigma:g}, the model", 1)
        self.notes.append(
            "The proof is for the smoothed model, not for single answers of this one. "
            f"To deploy it: stockade guard --method randomized-smoothing:sigma={sigma:g}"
        )
