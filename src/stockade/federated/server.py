"""The server's side of a round. The simulator and the Flower strategy both use it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stockade.core import catalogue
from stockade.core.errors import require
from stockade.federated.baffle import Baffle
from stockade.federated.roles import Aggregator, Decision, Round

Weights = dict[str, Tensor]
Poll = Callable[[Weights, int, list[int]], Sequence[bool | None]]  # a candidate, its round, those accepted: the votes


class Reply(NamedTuple):
    """Nothing in it is trusted."""

    weights: Any
    images: Any = 1


class Server:
    def __init__(self, weights: Mapping[str, Tensor], aggregator: Aggregator, gate: Baffle | None = None) -> None:
        self.aggregator, self.gate, self.memory = aggregator, gate, dict[Any, Any]()
        self.weights = self.first = {name: value.detach().clone() for name, value in weights.items()}
        self.rounds, self.accepted = list[dict[str, Any]](), list[int]()
        # Batch statistics count too, or an attacker could hide in them.
        self.names = [name for name, value in weights.items() if value.is_floating_point()]
        require(self.names, "The model has no weights to train.")
        self.head, start = slice(None), 0
        for name in self.names:
            end = start + weights[name].numel()
            self.head, start = slice(start, end) if weights[name].ndim > 1 else self.head, end

    def update_of(self, weights: Mapping[str, Tensor]) -> Tensor:
        own = self.weights
        return torch.cat([(weights[name].to(own[name]).float() - own[name].float()).flatten() for name in self.names])

    def moved(self, update: Tensor) -> Weights:
        weights = dict(self.weights)
        for name, change in zip(self.names, update.split([weights[name].numel() for name in self.names]), strict=True):
            weights[name] = (weights[name] + change.view(weights[name].shape)).to(weights[name].dtype)
        return weights

    def rehearse(self, updates: Iterable[Tensor]) -> None:
        self.aggregator.rehearse(updates, self.memory)  # type: ignore[attr-defined]

    def conclude(self, replies: Mapping[int, Reply | None], poll: Poll | None = None) -> dict[str, Any]:
        """Take one round's replies, by client id. The result is that round's record."""
        number, updates, dropped = len(self.rounds) + 1, dict[int, Tensor](), dict[int, str]()
        for client, reply in sorted(replies.items()):
            fault = self._fault(reply)
            if reply and not fault and (update := self.update_of(reply.weights)).isfinite().all():
                updates[client] = update
            else:
                dropped[client] = fault or "NaN or infinite values"
        record: dict[str, Any] = {"round": number, "dropped": dropped, "clients": list(updates)}
        self.rounds.append(record)
        if len(updates) < getattr(self.aggregator, "fewest", 1):
            return self._ended(record, "too few replies")

        counts = torch.tensor([float(replies[client].images) for client in updates], dtype=torch.float64)  # type: ignore[union-attr]
        round = Round(torch.stack(list(updates.values())), list(updates), counts, self.memory, number, self.head)
        updates.clear()
        decision = self.aggregator.aggregate(round)
        require(
            isinstance(decision, Decision) and decision.update.shape == round.updates.shape[1:],
            f"{catalogue.id_of(self.aggregator)}.aggregate must return a Decision, with one flat update.",
        )
        for name, values in ("weights", decision.weights), ("scores", decision.scores):
            record[name] = None if values is None else values.double().nan_to_num().tolist()
        if decision.restart:
            self.weights, self.accepted = self.first, []
            return self._ended(record, "restarted")
        candidate = self.moved(decision.update)
        if not all(candidate[name].isfinite().all() for name in self.names):
            return self._ended(record, "overflowed")
        candidate |= {name: candidate[name].clamp_min(0) for name in self.names if name.endswith("running_var")}
        votes = poll(candidate, number, self.accepted) if self.gate and poll else []
        if self.gate and sum(map(bool, votes)) >= self.gate.quorum:
            return self._ended(record, "voted down")
        self.weights, self.accepted = candidate, [*self.accepted, number]
        voters = sum(vote is not None for vote in votes)
        return self._ended(record, "not validated" if self.gate and voters < self.gate.quorum else "accepted")

    def _ended(self, record: dict[str, Any], outcome: str) -> dict[str, Any]:
        record["outcome"] = outcome
        return record

    def _fault(self, reply: Reply | None) -> str | None:
        if reply is None:
            return "no reply"
        if not isinstance(reply.weights, Mapping) or reply.weights.keys() != self.weights.keys():
            return "wrong names"
        for name in self.names:
            value = reply.weights[name]
            if not (isinstance(value, Tensor) and value.is_floating_point()) or value.shape != self.weights[name].shape:
                return "wrong shapes or types"
        counted = isinstance(reply.images, int | float) and 0 < reply.images < 2**53
        return None if counted else "no count of its images"
