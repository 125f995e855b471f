"""Objectives for doubtful data. They look at all the images now and then, and set some aside."""

import heapq
import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.errors import require, require_positive
from stockade.core.problem import indices, pick, without
from stockade.training.batch import Batch
from stockade.training.learner import Learner
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe

_LARGEST_CLASS = 5000  # that epic takes in one piece, since its distances grow with the square


class Census(NamedTuple):
    """Of all the run's images, in eval mode and without augmentation."""

    logits: Tensor
    labels: Tensor

    @classmethod
    def of(cls, learner: Learner) -> Census:
        course, model = learner.course, learner.frozen()
        images, ranks = course.images, course.ranks
        assert images.labels is not None
        mine = torch.cat(
            [model(part.pixels(course.device)).cpu() for part in images[ranks.rank :: ranks.size].chunks()]
        )
        logits = mine.new_empty(len(images), mine.shape[1])
        for rank, part in enumerate(ranks.gather(mine)):
            logits[rank :: ranks.size] = part
        return cls(logits, images.labels)

    @property
    def losses(self) -> Tensor:
        # In double precision, or the best-fitted images would all tie at 0.
        return F.cross_entropy(self.logits.double(), self.labels, reduction="none")


@dataclass(frozen=True, kw_only=True)
class Sifting(Standard):
    """Ordinary training on the images that are kept. A subclass says when to `sift`, and how."""

    sifts: ClassVar = True

    def round_at(self, batch: Batch) -> int:
        """How many siftings are due before this batch."""
        raise NotImplementedError

    def sift(self, census: Census, kept: Tensor) -> Tensor:
        raise NotImplementedError

    def kept_rows(self, learner: Learner, batch: Batch) -> Tensor:
        memory, ranks, due = batch.memory, learner.course.ranks, self.round_at(batch)
        memory.setdefault("kept", torch.ones(len(learner.course.images), dtype=torch.bool, device=batch.clean.device))
        if due > memory.get("round", 0):
            memory["kept"] = self.sift(Census.of(learner), memory["kept"].cpu()).to(batch.clean.device)
            memory["round"] = torch.tensor(due)
        return indices(memory["kept"][ranks.rank :: ranks.size][batch.positions])

    def step(self, learner: Learner, batch: Batch) -> Tensor:
        rows = self.kept_rows(learner, batch)
        return learner.learn(batch, (batch.clean[rows], batch.labels[rows]))

    def score(self, model: nn.Module, batch: Batch, crafted: tuple[Tensor, Tensor]) -> Tensor:  # type: ignore[override]
        pixels, labels = crafted
        if len(pixels) < 2:  # too few for batch norm. The step is still taken, since other processes wait for it
            return 0 * sum(weight.sum() for weight in model.parameters() if weight.requires_grad)  # type: ignore[return-value]
        return F.cross_entropy(model(pixels), labels, label_smoothing=batch.smoothing)


@dataclass(frozen=True, kw_only=True)
class TrimmedLoss(Sifting):
    """Against wrong labels: in each round, train on the share `alpha` of the images that the model fits best.

    An image that was dropped may return. It keeps a backdoor, whose images are fitted best of all; abl is for those.
    Shen and Sanghavi 2019.
    """

    alpha: float = 0.75  # about 5 points below the share of right labels
    rounds: int = 4
    warm_up: float = 0.15  # the share of the run before the first round
    by_class: bool = True  # trim each class alike, so that a hard one is not dropped whole
    fresh: bool = False  # begin each round from the starting weights

    def __post_init__(self) -> None:
        require_positive(self, "rounds")
        require(0 < self.alpha <= 1 and 0 < self.warm_up < 1, "trimmed-loss: alpha and warm_up are shares, as in 0.75.")

    def round_at(self, batch: Batch) -> int:
        return max(math.ceil(self._rounds_done(batch)), 0)

    def _rounds_done(self, batch: Batch) -> float:
        return self.rounds * (batch.done - self.warm_up) / (1 - self.warm_up)

    def sift(self, census: Census, kept: Tensor) -> Tensor:
        return self.lowest(census.losses, census.labels * self.by_class)

    def lowest(self, losses: Tensor, groups: Tensor) -> Tensor:
        kept = torch.zeros(len(losses), dtype=torch.bool)
        for rows in _members(groups):
            kept[rows[losses[rows].argsort(stable=True)[: max(math.floor(self.alpha * len(rows) + 1e-9), 1)]]] = True
        return kept

    def step(self, learner: Learner, batch: Batch) -> Tensor:
        if self.fresh:
            memory, due = batch.memory, self.round_at(batch)
            if "kept" not in memory:
                memory.update({f"first.{name}": value.clone() for name, value in learner.tensors.items()})
            if due > memory.get("round", 0):
                self.kept_rows(learner, batch)
                learner.model.load_state_dict({name: memory[f"first.{name}"] for name in learner.tensors})
                learner.optimiser.state.clear()
            # The rate follows the count of updates, and its schedule starts again too.
            within = self._rounds_done(batch) - (due - 1) if due else batch.done / self.warm_up
            learner.updates = int(within * (learner.course.batches - 1))
        return super().step(learner, batch)


def _members(groups: Tensor) -> tuple[Tensor, ...]:
    return groups.argsort(stable=True).split(groups.unique(return_counts=True)[1].tolist())


@dataclass(frozen=True, kw_only=True)
class Abl(Sifting):
    """Against backdoors: isolate the images that are learned first, train on the rest, then unlearn those.

    Until `isolate_at` the loss is held near `gamma`, and only a backdoor's images sink below it. From `unlearn_at`
    the loss is CE(rest) - CE(isolated). On clean data it unlearns the easiest images. Li, Lyu, Koren et al. 2021.
    """

    gamma: float = 0.5
    share: float = 0.01  # of the images, to isolate
    isolate_at: float = 0.3  # shares of the run
    unlearn_at: float = 0.94
    per_image: bool = False  # take the sign for each image, as the formula has it, and not for the batch's mean
    recipe: ClassVar = Recipe(epochs=15, batch_size=64, rate=0.03, drops=(0.7, 0.94), weight_decay=1e-4, augment=False)

    def __post_init__(self) -> None:
        require_positive(self, "gamma", or_zero=True)
        require(0 < self.share < 0.5, f"abl: share must lie between 0 and 0.5, not {self.share}.")
        require(0 < self.isolate_at <= self.unlearn_at <= 1, "abl: write 0 < isolate_at <= unlearn_at <= 1.")

    def round_at(self, batch: Batch) -> int:
        return int(batch.done > self.isolate_at)

    def sift(self, census: Census, kept: Tensor) -> Tensor:
        return kept.index_fill(0, census.losses.argsort(stable=True)[: math.ceil(self.share * len(kept))], False)

    def step(self, learner: Learner, batch: Batch) -> Tensor:
        rows, course = self.kept_rows(learner, batch), learner.course
        crafted = batch.clean[rows], batch.labels[rows]
        if batch.done > self.unlearn_at and len(isolated := indices(~batch.memory["kept"]).cpu()):
            drawn = course.images[isolated[torch.randint(len(isolated), (max(len(batch) // 4, 2),))]]
            assert drawn.labels is not None
            # Marked by negative labels. They share the batch, so that its statistics stay those of real data.
            more = drawn.pixels(course.device), -1 - drawn.labels.to(course.device)
            crafted = torch.cat([crafted[0], more[0]]), torch.cat([crafted[1], more[1]])
        return learner.learn(batch, crafted)

    def score(self, model: nn.Module, batch: Batch, crafted: tuple[Tensor, Tensor]) -> Tensor:  # type: ignore[override]
        pixels, labels = crafted
        if len(pixels) < 2 or self.isolate_at < batch.done <= self.unlearn_at:
            return super().score(model, batch, crafted)
        logits, isolated = model(pixels), labels < 0
        labels = labels.where(~isolated, -1 - labels)
        losses = F.cross_entropy(logits, labels, reduction="none")
        if batch.done <= self.isolate_at:
            return ((losses if self.per_image else losses.mean()).detach().sub(self.gamma).sign() * losses).mean()
        # A backdoor's images are fitted so well that CE has no gradient left. The log-odds have the same direction.
        odds, chance = pick(logits, labels) - without(logits, labels).logsumexp(1), math.log(max(logits.shape[1], 10))
        # The first cap keeps the ascent from destroying the model, the second the missed poisons from undoing it.
        return _mean(odds.clamp(min=-2 * chance), isolated) + _mean(losses.clamp(max=chance), ~isolated)


def _mean(values: Tensor, chosen: Tensor) -> Tensor:
    return (values * chosen).sum() / chosen.sum().clamp_min(1)


@dataclass(frozen=True, kw_only=True)
class Epic(Sifting):
    """Against poisons without a trigger: now and then, drop the images whose gradient is like no other's.

    In each class it picks medoids of softmax - one_hot(label), and drops for good those that are alone in their
    cluster. A backdoor's many images form a cluster, and stay. Yang, Liu and Mirzasoleiman 2022.
    """

    medoids: float = 0.1  # as a share of the images
    warm_up: float = 0.25  # shares of the run
    every: float = 0.05

    def __post_init__(self) -> None:
        require(
            all(0 < share < 1 for share in (self.medoids, self.warm_up, self.every)),
            "epic: medoids, warm_up and every are shares between 0 and 1.",
        )

    def round_at(self, batch: Batch) -> int:
        return max(math.ceil((batch.done - self.warm_up) / self.every), 0)

    def sift(self, census: Census, kept: Tensor) -> Tensor:
        gradients = census.logits.softmax(1) - F.one_hot(census.labels, census.logits.shape[1])
        kept, active = kept.clone(), indices(kept)
        for members in _members(census.labels[active]):
            for rows in active[members].tensor_split(math.ceil(len(members) / _LARGEST_CLASS)):
                count = min(math.ceil(self.medoids * len(rows)), len(rows) - 1)  # so that no class is emptied
                kept[rows[lone_medoids(gradients[rows], count)]] = False
        return kept


def lone_medoids(points: Tensor, count: int) -> Tensor:
    if count < 2:
        return torch.zeros(0, dtype=torch.long)
    distances = torch.cdist(points.double(), points.double()).fill_diagonal_(0)
    medoids = torch.tensor(facility_location(distances, count))
    return medoids[distances[medoids].argmin(0).bincount(minlength=count) == 1]


def facility_location(distances: Tensor, count: int) -> list[int]:
    """The greedy choice. A point's gain only falls, so an old one is a bound, and few need working out again."""
    table, chosen = distances.numpy(), [int(distances.sum(1).argmin())]
    nearest = table[chosen[0]].copy()
    gains = (distances[chosen[0]] - distances).clamp_min_(0).sum(1).tolist()
    queue = sorted((-gain, point, 1) for point, gain in enumerate(gains) if point != chosen[0])
    while len(chosen) < count:
        _, point, age = heapq.heappop(queue)
        if age == len(chosen):
            chosen.append(point)
            nearest = nearest.clip(max=table[point])
        else:
            heapq.heappush(queue, (-float((nearest - table[point]).clip(min=0).sum()), point, len(chosen)))
    return chosen
