"""The default aggregator."""

from dataclasses import dataclass

from stockade.federated.roles import Decision, Round, mean_of


@dataclass(frozen=True, kw_only=True)
class AutoAggregate:
    """Draft."""

    def aggregate(self, round: Round) -> Decision:
        return mean_of(round.updates, round.counts)
