"""The report of `federate`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, ClassVar, Self

from stockade.core.model import Model
from stockade.core.statistics import wilson_interval
from stockade.federated.simulation import Simulation
from stockade.reports.report import NOT_JSON, Report, Writers
from stockade.reports.robustness import percent


@dataclass(kw_only=True, repr=False, eq=False)
class FederationReport(Report):
    images: int  # tested on
    accuracy: float  # after the last round
    accuracy_interval: tuple[float, float]
    attack_success: float | None  # never counting images of the target class
    highest_late_success: float | None  # in the last 10 rounds
    honest_rejected: float | None  # the share of their updates that got no weight, where the aggregator says
    attackers_rejected: float | None  # over all rounds, whether they struck or not
    attackers: list[int]
    clients: list[dict[str, Any]]
    rounds: list[dict[str, Any]]
    model: Model = field(metadata=NOT_JSON)
    save_model: Callable[[Model, Path], None] = field(metadata=NOT_JSON)

    template: ClassVar = "federate.html"
    outputs: ClassVar = ("model",)

    @classmethod
    def of(cls, run: Simulation, **rest: Any) -> Self:
        rounds, last, count = run.server.rounds, run.server.rounds[-1], len(run.tested)
        pairs = [pair for one in rounds for pair in zip(one["clients"], one.get("weights") or (), strict=False)]

        def rejected(among: Callable[[int], bool]) -> float | None:
            verdicts = [float(weight == 0) for client, weight in pairs if among(client)]
            return mean(verdicts) if verdicts else None

        late = max((one["attack_success"] for one in rounds[-10:] if one["attack_success"] is not None), default=None)
        finding = f"After {len(rounds)} rounds the model gets {percent(last['accuracy'])} of {count:,} images right."
        if late is not None:
            finding += f" With {len(run.attackers)} of {len(run.clients)} clients hostile, their attack works on "
            finding += f"{percent(last['attack_success'])}, and on up to {percent(late)} in the last rounds."
        stalled = Counter(one["outcome"] for one in rounds if one["outcome"] not in ("accepted", "not validated"))
        warnings = [f"{times} of the rounds did not go on: {outcome}." for outcome, times in stalled.items()]
        if dropped := sum(len(one["dropped"]) for one in rounds):
            warnings.append(f"{dropped} replies were missing or not usable. If the loss became NaN, lower --rate.")
        return cls(
            command="federate",
            finding=finding,
            warnings=warnings,
            images=count,
            accuracy=last["accuracy"],
            accuracy_interval=wilson_interval(last["accuracy"] * count, count),
            attack_success=last["attack_success"],
            highest_late_success=late,
            honest_rejected=rejected(lambda client: client not in run.attackers),
            attackers_rejected=rejected(run.attackers.__contains__),
            attackers=list(run.attackers),
            clients=[{"images": len(own), "rejected": rejected(at.__eq__)} for at, own in enumerate(run.clients)],
            rounds=rounds,
            **rest,
        )

    def writers(self) -> Writers:
        return {"model": partial(self.save_model, self.model)}
