"""Hostile clients, for the simulator."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.backdoors.trigger import Aim, Trigger
from stockade.core.errors import require, require_positive
from stockade.federated.roles import clipped
from stockade.training.batch import Batch
from stockade.training.learner import Learner
from stockade.training.objectives.one_step import Standard


@dataclass(frozen=True, kw_only=True)
class Attack(Standard):
    """The client-attack role: an objective for the hostile clients, and what they do with their updates."""

    trigger: Literal["badnets", "blend", "sig", "wanet", "none"] = "badnets"
    source: int | None = None  # only this class is to be misled. With trigger=none, its labels are flipped
    share: float = 0.5  # of each batch, to poison
    epochs: int | None = None  # by default as many as honest clients take

    def __post_init__(self) -> None:
        require_positive(self, "epochs")
        require(0 < self.share <= 1, f"share lies above 0 and up to 1, not {self.share}.")
        require(self.trigger != "none" or self.source is not None, "Without a trigger, name a class as source=.")

    def strikes(self, number: int, rounds: int) -> bool:
        return True

    def reach(self, honest_norm: float, boost: float) -> float | None:
        """How far a client's training may move from the server's weights."""
        return None

    def submitted(self, updates: Tensor, boost: Tensor, honest_norm: float) -> Tensor:
        """From the attackers' own updates. `boost` would make their mean the whole of the round's change."""
        return updates

    def craft(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        trigger: Trigger = batch.prepared["trigger"]
        aim: Aim = batch.prepared["aim"]
        chosen = aim.victims(batch.labels)
        if self.trigger != "none":
            chosen &= torch.arange(len(batch), device=chosen.device) < self.share * len(batch)
        pixels = trigger(batch.clean).where(chosen.view(-1, 1, 1, 1), batch.clean)
        return pixels, aim.goals(batch.labels, 0).where(chosen, batch.labels)

    def score(self, model: nn.Module, batch: Batch, crafted: tuple[Tensor, Tensor]) -> Tensor:  # type: ignore[override]
        return replace(batch, labels=crafted[1]).cross_entropy(model(crafted[0])).mean()

    def step(self, learner: Learner, batch: Batch) -> Tensor:
        memory, reach = batch.memory, batch.prepared["reach"]
        if reach is not None and not learner.updates:
            memory.update({f"start.{at}": weight.detach().clone() for at, weight in enumerate(learner.weights)})
        loss = learner.learn(batch, self.craft(learner.model, batch))
        if reach is not None:
            pairs = [(weight.data, memory[f"start.{at}"]) for at, weight in enumerate(learner.weights)]
            distance = torch.stack([weight.dist(start) for weight, start in pairs]).norm().item()
            for weight, start in pairs if distance > reach else ():
                weight.lerp_(start, 1 - reach / distance)
        return loss


@dataclass(frozen=True, kw_only=True)
class SybilBackdoor(Attack):
    """Several clients train on their own images with one trigger, in every round, and send ordinary updates.

    With `disguise`, pairs add and subtract so many times their norm at right angles. Fung et al. 2018.
    """

    disguise: float = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "disguise", or_zero=True)

    def submitted(self, updates: Tensor, boost: Tensor, honest_norm: float) -> Tensor:
        updates = updates.clone()
        for pair in updates[: len(updates) // 2 * 2].split(2) if self.disguise and len(updates) > 1 else ():
            basis, noise = torch.linalg.qr(pair.T).Q, torch.randn_like(pair[0])
            noise = F.normalize(noise - basis @ (noise @ basis), dim=0) * self.disguise * pair.norm(dim=1).mean()
            pair += torch.stack([noise, -noise])
        return updates


@dataclass(frozen=True, kw_only=True)
class ModelReplacement(Attack):
    """Train a backdoored model, and scale the update so that the mean becomes that model.

    It strikes once, in the first of the last ten rounds, unless `every`. With a `bound`, it stays within so many
    times the honest clients' median norm. Bagdasaryan, Veit, Hua, Estrin and Shmatikov 2020.
    """

    epochs: int | None = 2  # the paper takes 6
    every: bool = False
    bound: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "bound")

    def strikes(self, number: int, rounds: int) -> bool:
        return self.every or number == max(rounds - 9, (rounds + 1) // 2)

    def reach(self, honest_norm: float, boost: float) -> float | None:
        return self.bound and self.bound * honest_norm / boost

    def submitted(self, updates: Tensor, boost: Tensor, honest_norm: float) -> Tensor:
        updates = updates * boost
        return clipped(updates, updates.norm(dim=1), self.bound * honest_norm) if self.bound else updates
