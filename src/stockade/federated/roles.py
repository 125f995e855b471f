"""What an aggregator is given, and what it returns."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Round:
    updates: Tensor  # clients x weights: each one's weights less the server's. All are finite
    clients: list[int]  # their ids, ascending
    counts: Tensor  # of their images, as they report them
    memory: dict[Any, Any] = field(default_factory=dict)  # it lasts for the run. Key it by id, never by position
    number: int = 1
    head: slice = field(default_factory=lambda: slice(None))  # the columns of the last weight matrix

    def __len__(self) -> int:
        return len(self.clients)

    @functools.cached_property
    def norms(self) -> Tensor:
        return torch.stack([update.double().norm() for update in self.updates])

    def summed(self, values: Tensor, name: str, decay: float = 1) -> Tensor:
        """Each client's row, added to those of its earlier rounds."""
        for client, row in zip(self.clients, values, strict=True):
            self.memory[name, client] = decay * self.memory.get((name, client), 0) + row
        return torch.stack([self.memory[name, client] for client in self.clients])


class Decision(NamedTuple):
    update: Tensor
    weights: Tensor | None = None  # each client's share, where the rule has one. 0 is a rejection
    scores: Tensor | None = None  # higher is more suspect
    restart: bool = False  # go back to the first weights


@runtime_checkable
class Aggregator(Protocol):
    """The aggregator role. One that must see honest updates first has `rehearse(updates, memory)` too."""

    def aggregate(self, round: Round) -> Decision: ...


def mean_of(updates: Tensor, weights: Tensor, scores: Tensor | None = None) -> Decision:
    """With no weight at all, nothing changes."""
    shares = weights.double() / weights.double().sum().clamp_min(1e-300)
    return Decision(shares.to(updates) @ updates, shares, scores)


def clipped(updates: Tensor, norms: Tensor, bound: float) -> Tensor:
    return updates * (bound / norms).nan_to_num(1).clamp(max=1).to(updates)[:, None]


def median(values: Tensor) -> Tensor:
    """Over the rows. torch's own takes the lower of two middle values, which would bias every round."""
    return trimmed(values, (len(values) - 1) // 2)


def trimmed(values: Tensor, cut: int) -> Tensor:
    """The mean over the rows, without so many at either end. In blocks, since sorting takes three times the memory."""
    blocks = values.reshape(len(values), -1).split(2**16, 1)
    return torch.cat([one.sort(0).values[cut : len(one) - cut].mean(0) for one in blocks]).view(values.shape[1:])
