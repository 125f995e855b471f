"""The default aggregator."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stockade.core.errors import require, require_positive
from stockade.federated.roles import Decision, Round, clipped, mean_of, median


@dataclass(frozen=True, kw_only=True)
class AutoAggregate:
    """Reject clients who move weights that the others leave alone, or who differ from the others in the same way.

    A backdoor must be written somewhere that the task does not use, and attackers who share one agree on it. The
    rest are clipped to the median norm, and averaged with equal weights. It needs an honest majority, and no data.
    """

    bar: float = 3.5  # in robust deviations from the round's median client
    memory: float = 0.7  # how much a client's earlier evidence counts, one round later

    def __post_init__(self) -> None:
        require_positive(self, "bar")
        require(0 <= self.memory <= 1, f"auto-aggregate: memory is a share, not {self.memory}.")

    def aggregate(self, round: Round) -> Decision:
        scores = torch.zeros(len(round), dtype=torch.float64)
        if len(round) >= 3:
            sums = round.summed(F.pad(self.evidence(round), (0, 1), value=1), "evidence", self.memory)
            offsets = sums[:, :2] / sums[:, 2:] - median(sums[:, :2] / sums[:, 2:])
            scores = (offsets / (1.4826 * median(offsets.abs())).clamp_min(1e-3)).amax(1)
        return mean_of(clipped(round.updates, round.norms, median(round.norms).item()), scores <= self.bar, scores)

    def evidence(self, round: Round) -> Tensor:
        """For each client, against the median one: how odd its direction is, and how like two others' oddness."""
        offsets = round.updates / round.norms.clamp_min(1e-30).to(round.updates)[:, None]
        offsets -= median(offsets)
        spreads = median(offsets.abs())
        offsets /= spreads + 0.05 * spreads.mean() + 1e-12
        products = (offsets @ offsets.T).double().cpu()
        squares = products.diagonal() + 1e-30
        cosines = (products / torch.outer(squares, squares).sqrt()).fill_diagonal_(-1)
        evidence = torch.stack([squares.log(), cosines.topk(2).values.mean(1)], 1)
        return evidence - median(evidence)
