"""The report of `leak`."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from stockade.privacy.guarantee import rounded_up
from stockade.privacy.membership import Leakage
from stockade.privacy.roc import Roc
from stockade.reports.report import NOT_JSON, Report
from stockade.reports.robustness import percent


@dataclass(kw_only=True, repr=False, eq=False)
class LeakReport(Report):
    members: int
    others: int
    auc: float
    true_positive_rate: dict[
        str, Any
    ]  # by false-positive rate: a `rate` and its `interval`, or null for too few images
    roc: list[list[float]]  # false-positive rates, and true-positive rates
    epsilon_lower_bound: float  # at 95%
    claimed_epsilon: float | None
    delta: float
    details: dict[str, Any]
    leakage: Leakage = field(metadata=NOT_JSON)  # the scores

    template: ClassVar = "leak.html"

    @classmethod
    def of(cls, found: Leakage, claim: dict[str, Any] | None, delta: float, **rest: Any) -> Self:
        roc = Roc(found.members.double().numpy(), found.others.double().numpy())
        rates: dict[str, Any] = {f"{rate:g}": roc.at(rate) for rate in (0.001, 0.01)}
        bound = roc.least_epsilon(delta) if found.least_epsilon is None else found.least_epsilon
        finding = f"This test tells training images from others with an AUC of {roc.auc:.3f}, where 0.5 is chance."
        if "right" in found.details:
            finding = f"{found.details['right']} of {found.details['guesses']} guesses about the canaries were right."
        elif rates["0.01"]:
            finding += f" It finds {percent(rates['0.01']['rate'])} of them while accusing 1% of the others."
        finding += f" So epsilon is at least {bound:.2f}" if bound >= 0.005 else " That rules out no epsilon"
        finding += f", and the model claims {rounded_up(claim['epsilon'])}." if claim else "."
        cause = "The training has a fault" + ", or the two sets differ by more than chance" * (not found.least_epsilon)
        return cls(
            command="leak",
            finding=finding,
            warnings=[f"The leak exceeds the claimed epsilon. {cause}."] * bool(claim and bound > claim["epsilon"]),
            members=len(found.members),
            others=len(found.others),
            auc=roc.auc,
            true_positive_rate=rates,
            roc=roc.curve(),
            epsilon_lower_bound=bound,
            claimed_epsilon=claim["epsilon"] if claim else None,
            delta=delta,
            details=dict(found.details),
            leakage=found,
            **rest,
        )
