"""The same aggregators as a strategy for Flower's message API."""

import random
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stockade.core import catalogue
from stockade.core.errors import import_extra, require
from stockade.federated.baffle import Baffle
from stockade.federated.roles import Aggregator
from stockade.federated.server import Reply, Server, Weights

if not TYPE_CHECKING:
    import_extra("flwr", "flower")

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.exception import InconsistentMessageReplies
from flwr.serverapp.strategy import FedAvg


class RobustStrategy(FedAvg):  # type: ignore[misc]
    """In place of Flower's FedAvg, whose other options it takes. `server.rounds` has each round's record.

    Args:
        method: An aggregator, by id or as an object.
        gate: "baffle". The clients must then answer queries with `baffle_vote`.
        honest_updates: For spectral-anomaly: flat updates that the server made from its own data.
        vote_timeout: The seconds that validators get.
    """

    def __init__(
        self,
        method: str | Aggregator = "auto-aggregate",
        *,
        gate: str | Baffle | None = None,
        honest_updates: Iterable[Tensor] | None = None,
        vote_timeout: float = 600,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.aggregator = catalogue.resolve(method, "aggregator", Aggregator)
        self.gate = None if gate is None else catalogue.resolve(gate, "round-gate", Baffle)
        require(
            (honest_updates is not None) == hasattr(self.aggregator, "rehearse"),
            "spectral-anomaly needs honest_updates, and no other aggregator takes them.",
        )
        self.honest_updates, self.vote_timeout = honest_updates, vote_timeout
        self.asked, self.validators = list[int](), list[int]()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if server_round == 1:
            self.server, self.grid = Server(arrays.to_torch_state_dict(), self.aggregator, self.gate), grid
            if self.honest_updates is not None:
                self.server.rehearse(self.honest_updates)
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self.asked = [message.metadata.dst_node_id for message in messages]
        return messages

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        """Flower's own check would let one bad reply stop the run. Clients' metrics are not trusted, and left out."""
        read = dict.fromkeys(self.asked) | {one.metadata.src_node_id: self._read(one) for one in replies}
        record = self.server.conclude(read, self._poll)
        figures = {"dropped": len(record["dropped"]), "rejected": (record.get("weights") or []).count(0)}
        figures["accepted"] = int(record["round"] in self.server.accepted)
        return ArrayRecord.from_torch_state_dict(self.server.weights), MetricRecord(figures)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        with suppress(InconsistentMessageReplies, ArithmeticError, TypeError, ValueError):
            return super().aggregate_evaluate(server_round, replies)
        return None

    def _read(self, message: Message) -> Reply | None:
        if message.has_error():
            return None
        with suppress(Exception):  # a client can send any bytes
            (arrays,), (metrics,) = message.content.array_records.values(), message.content.metric_records.values()
            return Reply(arrays.to_torch_state_dict(), metrics.get(self.weighted_by_key))
        return Reply(None)

    def _poll(self, candidate: Weights, number: int, accepted: list[int]) -> list[bool | None]:
        """The validators stay the same, since each needs its own history. Those that left are replaced."""
        assert self.gate is not None
        present = list(self.grid.get_node_ids())
        random.SystemRandom().shuffle(present)
        self.validators = sorted(present, key=lambda node: node not in self.validators)[: self.gate.validators]
        config = {"gate": catalogue.spell(self.gate), "round": number, "accepted": accepted[-1 - self.gate.history :]}
        content = RecordDict({"arrays": ArrayRecord.from_torch_state_dict(candidate), "baffle": ConfigRecord(config)})
        queries = [Message(content, message_type=MessageType.QUERY, dst_node_id=node) for node in self.validators]
        answers = self.grid.send_and_receive(queries, timeout=self.vote_timeout)
        votes = (one.content.config_records.get("baffle", {}).get("objects") for one in answers if not one.has_error())
        return [vote if isinstance(vote, bool) else None for vote in votes]


def baffle_vote(query: Message, context: Context, profile: Tensor) -> Message:
    """A client's answer, given the `error_profile` of the query's "arrays" on its own data. That never leaves it."""
    config = query.content["baffle"]
    require(str(config["gate"]).startswith("baffle:") and ".py:" not in config["gate"], "The query names no gate.")
    gate, number = catalogue.resolve(config["gate"], "round-gate", Baffle), config["round"]
    earlier = context.state.get("baffle", {})
    kept = {str(one): earlier[str(one)] for one in config["accepted"] if str(one) in earlier}
    context.state["baffle"] = ConfigRecord(kept := kept | {str(number): profile.double().tolist()})
    profiles = {int(one): torch.tensor(values, dtype=torch.float64) for one, values in kept.items()}
    vote = gate.objects(profiles, list(config["accepted"]), number)
    return Message(RecordDict({"baffle": ConfigRecord({} if vote is None else {"objects": vote})}), reply_to=query)
