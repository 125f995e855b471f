"""Everything that decides one run of the loop."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from stockade.core.images import Images
from stockade.core.ranks import Ranks
from stockade.core.threats import Threat
from stockade.training.recipe import Recipe
from stockade.training.roles import Addon, Objective
from stockade.training.speed import Speed
from stockade.training.store import Store

if TYPE_CHECKING:
    from stockade.training.validation import Validation

_NETWORKS = {"small-cnn": 0, "small-cnn-32": 6, "small-cnn-48": 25, "small-cnn-64": 60, "preact-resnet18": 100}


@dataclass(frozen=True, kw_only=True, eq=False)
class Course:
    images: Images
    classes: int
    objective: Objective
    recipe: Recipe
    device: torch.device
    seed: int = 0
    threat: Threat | None = None
    addons: tuple[Addon, ...] = ()
    extra: Images | None = None
    extra_share: float = 0.0  # of each batch
    teachers: tuple[nn.Module, ...] = ()  # frozen, and giving logits unless the objective's `prepare` says otherwise
    teacher_speeds: tuple[Speed, ...] = ()
    prepared: Mapping[str, Any] = field(default_factory=dict)  # what `prepare` made for the steps; never saved
    notes: tuple[str, ...] = ()  # and what it has to tell the user
    validation: Validation | None = None
    pretrained: bool = False  # whether the starting weights are worth anything
    budget: int | None = None  # a number of batches, fitted to the time, in place of the recipe's epochs
    until: Callable[[], bool] = bool  # asked after each batch; true ends the run there
    # Where the network is left to us: the choices, and the epochs that each must get to beat the one before.
    networks: Mapping[str, int] = field(default_factory=_NETWORKS.copy)
    speed: Speed = field(default_factory=Speed)
    ranks: Ranks = field(default_factory=Ranks)
    store: Store = field(default_factory=Store)
    spent: dict[str, float] = field(default_factory=dict)  # the seconds of each finished run, side runs included

    @property
    def batches_per_epoch(self) -> int:
        """Few enough that batch norm never meets a batch of one, on any rank."""
        return min(math.ceil(len(self.images) / self.recipe.batch_size), len(self.images) // self.ranks.size // 2)

    @property
    def replays(self) -> int:
        """Updates for each batch. They count as epochs."""
        return getattr(self.objective, "replays", 1)

    @property
    def batches(self) -> int:
        return self.budget or math.ceil(self.recipe.epochs * self.batches_per_epoch / self.replays)

    def seed_for(self, *purpose: object) -> int:
        """Every draw of a run follows from its seed and its place, so a checkpoint needs no random state."""
        return int.from_bytes(hashlib.sha256(repr((self.seed, *purpose)).encode()).digest()[:7])

    def side_course(self, name: str, objective: Objective, recipe: Recipe, **changes: Any) -> Course:
        """A plain run on the same images, for a network that this run needs first."""
        recipe = replace(recipe, batch_size=self.recipe.batch_size)
        if recipe.augment is None:
            recipe = replace(recipe, augment=self.recipe.augment)
        shared: dict[str, Any] = {
            key: getattr(self, key) for key in ("images", "classes", "device", "speed", "ranks", "spent")
        }
        store, seed = self.store.inside(name), self.seed_for(name)
        return Course(objective=objective, recipe=recipe, store=store, seed=seed, **shared | changes)
