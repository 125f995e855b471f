"""What a test of ownership found, the three valid null hypotheses, and the verdict that follows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import Tensor
lazy from scipy.special import betainc

LEVEL = 1e-6  # an accuser who tries N keys gains a factor N, so the usual 0.05 would prove nothing
_ORDINARY = 1e-3  # above this a keyed test shows no trace of the mark

Verdict = Literal["copy", "independent", "inconclusive"]
Null = Literal["keyed-binomial", "decoy-keys", "reference-models"]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """The null hypothesis is always that the suspect was made without the owner's model and key."""

    statistic: str  # what `value` is
    value: float | None  # None: the suspect could not be tested
    lower_is_copy: bool = False
    null: Null | None = None  # how `p_value` was reached, if there is one
    p_value: float | None = None
    ordinary: bool = False  # the test could have told, and the suspect looks like any independent model
    refused: float = 0.0  # the share of queries that got no answer
    reason: str = "This method has no valid null hypothesis without reference models. Give --references."
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        if self.p_value is not None and self.p_value <= LEVEL:
            return "copy"
        return "independent" if self.ordinary and self.refused <= 0.1 else "inconclusive"

    @property
    def likeness(self) -> float:
        """Higher is more like a copy."""
        assert self.value is not None
        return -self.value if self.lower_is_copy else self.value


def untested(statistic: str, reason: str) -> Evidence:
    return Evidence(statistic=statistic, value=None, reason=reason)


def binomial_tail(matches: int, trials: int, chance: float) -> float:
    """P[Binomial(trials, chance) >= matches]. It stops at 1e-300, since no p-value is 0."""
    return max(float(betainc(matches, trials - matches + 1, chance)), 1e-300) if matches else 1.0


def matching(said: Tensor, expected: Tensor, statistic: str = "share of labels matched") -> Evidence:
    """The one match counter. It claims no null. A label of -1 is a refusal."""
    matches, trials = int((said.cpu() == expected.cpu()).sum()), len(expected)
    details, refused = {"matches": matches, "trials": trials}, int((said < 0).sum()) / trials
    return Evidence(statistic=statistic, value=matches / trials, refused=refused, details=details)


def keyed_binomial(counted: Evidence, chance: float, tests: int = 1) -> Evidence:
    """Valid only if the key drew each expected answer independently, and no query depends on the draws."""
    matches, trials = counted.details["matches"], counted.details["trials"]
    p_value, least = (min(tests * binomial_tail(count, trials, chance), 1.0) for count in (matches, trials))
    reason = f"An independent model matches each with a chance of at most {chance:.3g}."
    if least > LEVEL:
        reason += f" With so few, even a perfect match gives p = {least:.2g}."
    return replace(
        counted,
        null="keyed-binomial",
        p_value=p_value,
        ordinary=p_value > _ORDINARY and least <= LEVEL,
        reason=reason,
        details=counted.details | {"chance": chance, "tests": tests},
    )


def ranked(own: Evidence, others: Sequence[Evidence], null: Literal["decoy-keys", "reference-models"]) -> Evidence:
    """The suspect's rank among scores that are exchangeable with its own under the null. Ties count for the suspect."""
    rivals = sum(other.likeness >= own.likeness for other in others)
    kind = null.replace("-", " ")
    reason = f"{rivals:,} of {len(others):,} {kind} score as well, and so many allow no p below 1/{len(others) + 1:,}."
    p_value = (1 + rivals) / (len(others) + 1)
    return replace(own, null=null, p_value=p_value, ordinary=rivals > 0.01 * len(others), reason=reason)
