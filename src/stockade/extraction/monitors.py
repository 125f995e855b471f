"""Monitors, which change no answer: they remember each client's queries, and raise alarms."""

import importlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
lazy from scipy.stats import shapiro

from stockade.core.errors import require, require_positive
from stockade.core.guarded import State
from stockade.extraction.watching import REJECTED, Alarm
from stockade.guards.lesson import Lesson

_WINDOW = 5000  # distances; Shapiro-Wilk's weights are not accurate for more


def _pooled(pixels: Tensor, side: int) -> Tensor:
    """A row for each image, averaged down to at most this height and width."""
    size = min(pixels.shape[2], side), min(pixels.shape[3], side)
    return (pixels if size == pixels.shape[2:] else F.adaptive_avg_pool2d(pixels, size)).flatten(1).cpu()


def _honest_queries(lesson: Lesson, side: int, most: int) -> tuple[Tensor, Tensor]:
    """The owner's images as a client would send them, pooled, and the labels that it would be answered."""
    rows, labels = [], []
    for chunk in lesson.raw[:most].chunks(2**20):
        pixels = chunk.pixels(lesson.device)
        answers, rejected = lesson.front.serve(pixels)
        rows.append(_pooled(pixels, side))
        labels.append(answers.argmax(1).masked_fill(rejected, REJECTED).cpu())
    return torch.cat(rows), torch.cat(labels)


class _Reminders(dict[str, int]):
    """An alarm is repeated only once the client's queries have doubled, so nobody can flood the file."""

    def due(self, client: str, queries: int) -> bool:
        if due := queries >= 2 * self.get(client, 0):
            self[client] = queries
        return due


@dataclass(frozen=True, kw_only=True)
class Prada:
    """Raises an alarm when the distances between a client's queries stop looking normally distributed.

    Each query's distance to the nearest stored one of its class is logged. Every 10 queries the last 5,000 are tested,
    and Shapiro-Wilk's W below `delta` is an alarm. By default delta is the lowest W in `streams` honest streams of
    `length` queries. About `stored` images are kept for a client, at up to 32 x 32. It finds near copies of earlier
    queries, and misses a thief who sends natural images. Juuti et al. 2019.
    """

    delta: float | None = None
    stored: int = 2000
    streams: int = 99
    length: int = 500

    def __post_init__(self) -> None:
        require(self.delta is None or 0 < self.delta < 1, f"prada: delta must lie between 0 and 1, not {self.delta}.")
        require_positive(self, "stored", "streams", "length")

    def fit(self, lesson: Lesson) -> State:
        if self.delta is not None:
            return State(delta=torch.tensor(self.delta))
        rows, labels = _honest_queries(lesson, 32, 10 * self.length)
        lowest = math.inf
        for _ in range(self.streams):
            chosen = torch.randperm(len(rows))[: self.length]
            lowest = min([lowest, *Distances(self.stored, lesson.classes).add(rows[chosen], labels[chosen])])
        if lowest == math.inf:
            lesson.notes.append("The streams were too short to set delta on, so it is 0.9, with unknown false alarms.")
            return State(delta=torch.tensor(0.9))
        require(lowest > 0, "prada: the images are mostly copies of each other. Give others, or set delta.")
        lesson.notes.append(
            f"Its delta is {lowest:.3f}, the lowest W in {self.streams} streams of {len(chosen):,} honest queries, "
            f"drawn from {len(rows):,} images."
        )
        return State(delta=torch.tensor(lowest))

    def watch(self, state: State, classes: int) -> _Normality:
        importlib.import_module("scipy.stats")  # now, or a client would wait a second for it
        return _Normality(float(state.get_buffer("delta")), defaultdict(lambda: Distances(self.stored, classes)))


class _Stored:
    """The paper's G, E and T for one class. When G is full, the oldest query makes room."""

    def __init__(self, first: NDArray[np.float32], room: int) -> None:
        self.rows, self.halves = np.empty((room, len(first)), np.float32), np.empty(room, np.float32)
        self.count, self.total, self.squares, self.threshold = 0, 0.0, 0.0, 0.0
        self._store(first, 0)

    def distance(self, row: NDArray[np.float32]) -> float:
        # Not `@`, whose threads would go on spinning while the model's need the cores.
        nearest = (self.halves[: self.count] - np.einsum("ij,j", self.rows[: self.count], row)).argmin()
        distance = float(np.linalg.norm(self.rows[nearest] - row))  # the expanded square is too coarse for near copies
        if distance > self.threshold:
            self._store(row, distance)
        return distance

    def _store(self, row: NDArray[np.float32], distance: float) -> None:
        place = self.count % len(self.rows)
        self.rows[place], self.halves[place] = row, row @ row / 2
        self.count, self.total, self.squares = self.count + 1, self.total + distance, self.squares + distance**2
        mean = self.total / self.count
        self.threshold = max(self.threshold, mean - math.sqrt(max(self.squares / self.count - mean**2, 0)))


class Distances:
    """What prada remembers of one client. Rejected queries count as one more class."""

    def __init__(self, stored: int, classes: int) -> None:
        self.room, self.groups = max(stored // classes, 4), dict[int, _Stored]()
        self.log, self.owners = np.empty(_WINDOW), np.empty(_WINDOW, np.int64)
        self.queries = self.logged = 0

    def add(self, rows: Tensor, labels: Tensor) -> list[float]:
        """W at each tenth query, once there are enough."""
        found = []
        for row, label in zip(rows.numpy(), labels.tolist(), strict=True):
            if label in self.groups:
                place = self.logged % _WINDOW
                self.log[place], self.owners[place] = self.groups[label].distance(row), label - REJECTED
                self.logged += 1
            else:
                self.groups[label] = _Stored(row, self.room)
            self.queries += 1
            if self.queries % 10 == 0 and (statistic := self.normality()) is not None:
                found.append(statistic)
        return found

    def normality(self) -> float | None:
        owners = self.owners[: self.logged]
        pool = self.log[: self.logged][np.bincount(owners)[owners] >= 10]
        if len(pool) > 100 and np.ptp(pool) > 0:
            pool = pool[np.abs(pool - pool.mean()) < 3 * pool.std()]
        if len(pool) <= 100:
            return None
        return float(shapiro(pool).statistic) if np.ptp(pool) > 1e-9 else 0.0  # which scipy would call perfectly normal


@dataclass(frozen=True, eq=False)
class _Normality:
    delta: float
    clients: dict[str, Distances]
    reminders: _Reminders = field(default_factory=_Reminders)

    def see(self, client: str, pixels: Tensor, labels: Tensor) -> Iterator[Alarm]:
        memory = self.clients[client]
        lowest = min(memory.add(_pooled(pixels, 32), labels), default=1.0)
        if lowest < self.delta and self.reminders.due(client, memory.queries):
            figures = {"queries": memory.queries, "w": lowest, "delta": self.delta}
            yield Alarm((client,), "The distances between this client's queries look synthetic.", figures)


def status(guessed: Tensor, labels: Tensor) -> float:
    """I(guessed; labels) / H(labels)."""

    def entropy(values: Tensor) -> float:
        return float(torch.special.entr(values.unique(return_counts=True)[1].double() / len(values)).sum())

    whole, joint = entropy(labels), entropy(guessed * (labels.max() + 1) + labels)
    return min(max((entropy(guessed) + whole - joint) / whole, 0.0), 1.0)


def _moments(rows: Tensor, labels: Tensor, classes: int) -> Tensor:
    """[X 1]'[X 1 Y]: all that a ridge classifier needs of a log. It never grows, and logs are pooled by adding."""
    rows = F.pad(rows.double(), (0, 1), value=1)
    return rows.T @ torch.cat([rows, F.one_hot(labels, classes).double()], 1)


@dataclass(frozen=True, kw_only=True)
class ExtractionWarning:
    """Warns when a client, or up to `colluders` of them together, could have learned much of the model.

    Every `every` queries, a ridge classifier on 8 x 8 thumbnails is fitted to the client's answers. Its status is
    I(proxy; model) / H(model) on the owner's images. So weak a proxy stays far below 1 on photographs, so by default
    the threshold lies 70% of the way from chance to what it reaches from the owner's other images. It measures
    exposure and not intent: a heavy honest user trips it. After Kesarwani et al. 2018, which treats decision trees.
    """

    threshold: float | None = None
    every: int = 100
    colluders: int = 3
    ridge: float = 1.0

    def __post_init__(self) -> None:
        fits = self.threshold is None or 0 < self.threshold < 1
        require(fits, f"extraction-warning: threshold must lie between 0 and 1, not {self.threshold}.")
        require_positive(self, "every", "colluders", "ridge")

    def fit(self, lesson: Lesson) -> State:
        rows, labels = _honest_queries(lesson, 8, 12_000)
        rows, labels = rows[labels != REJECTED], labels[labels != REJECTED]
        count = min(len(rows) // 2, 2000)
        require(
            len(labels[:count].unique()) > 1,
            "extraction-warning needs images that the model puts in several classes. Check the model and the data.",
        )
        state = State(rows=rows[:count].clone(), labels=labels[:count].clone())
        chance = status(labels[:count][torch.randperm(count)], labels[:count])  # far above 0 with many classes
        reached = self.status(_moments(rows[count:], labels[count:], lesson.classes), state)
        require(
            self.threshold or reached > chance + 0.02,
            f"extraction-warning: its proxy learns next to nothing from {len(rows) - count:,} images (status "
            f"{reached:.2f}, against {chance:.2f} by chance), so its alarms would mean nothing. Give more images.",
        )
        limit = self.threshold or chance + 0.7 * (reached - chance)
        lesson.notes.append(
            f"It warns above a status of {limit:.2f}. Chance gives {chance:.2f}, and {len(rows) - count:,} of your "
            f"images give {reached:.2f}. The model folder holds 8 x 8 thumbnails of {count:,} others."
            + " With under 1,000, the status is noisy."
            * (count < 1000)
        )
        return state.add(limit=torch.tensor(limit))

    def status(self, moments: Tensor, state: State) -> float:
        size, rows = len(moments), state.get_buffer("rows").cpu()
        penalty = F.pad(moments.new_full((size - 1,), self.ridge), (0, 1)).diag()  # none on the intercept
        weights = torch.linalg.solve(moments[:, :size] + penalty, moments[:, size:]).float()
        unseen = moments[-1, size:] == 0  # such a class scores 0, which would win wherever the others are negative
        scores = torch.addmm(weights[-1], rows, weights[:-1]).masked_fill(unseen, -torch.inf)
        return status(scores.argmax(1), state.get_buffer("labels").cpu())

    def watch(self, state: State, classes: int) -> Exposure:
        return Exposure(self, state, classes)


class Exposure:
    """What extraction-warning remembers of all clients."""

    def __init__(self, method: ExtractionWarning, state: State, classes: int) -> None:
        self.method, self.state, self.classes, self.limit = method, state, classes, float(state.get_buffer("limit"))
        self.moments, self.queries, self.statuses = dict[str, Tensor](), defaultdict[str, int](int), dict[str, float]()
        self.reminders, self.grouped, self.unsearched = _Reminders(), set[str](), 0

    def see(self, client: str, pixels: Tensor, labels: Tensor) -> Iterator[Alarm]:
        answered, every = labels != REJECTED, self.method.every
        if not (count := int(answered.sum())):
            return
        moments = _moments(_pooled(pixels, 8)[answered], labels[answered], self.classes)
        self.moments[client] = moments.add_(self.moments.get(client, 0))
        self.queries[client] += count
        if self.queries[client] % every < count:
            self.statuses[client] = found = self.method.status(moments, self.state)
            if found > self.limit and self.reminders.due(client, self.queries[client]):
                yield self._alarm([client], found, "This client's answers reveal much of the model.")
        self.unsearched += count
        # A search fits a proxy for each client, so with more clients it runs less often.
        if self.unsearched >= every * min(len(self.moments), 64):
            self.unsearched, (group, found) = 0, self.collusion()
            if len(group) > 1 and found > self.limit and not self.grouped.issuperset(group):
                self.grouped.update(group)
                yield self._alarm(group, found, "These clients' answers together reveal much of the model.")

    def collusion(self) -> tuple[list[str], float]:
        """The group that a greedy search finds, and its status. Whoever has had an alarm alone is left out."""
        others = [client for client in self.moments if client not in self.reminders]
        others = sorted(others, key=lambda client: (-self.statuses.get(client, 0), -self.queries[client]))[:64]
        if len(others) < 2:
            return [], 0.0
        group = [others.pop(0)]
        pooled = self.moments[group[0]]
        best = self.method.status(pooled, self.state)
        while others and len(group) < self.method.colluders and best <= self.limit:
            found, client = max((self.method.status(pooled + self.moments[one], self.state), one) for one in others)
            if found <= best:
                break
            best, pooled = found, pooled + self.moments[client]
            group.append(others.pop(others.index(client)))
        return group, best

    def _alarm(self, clients: list[str], found: float, message: str) -> Alarm:
        queries = sum(self.queries[client] for client in clients)
        return Alarm(tuple(clients), message, {"queries": queries, "status": found, "threshold": self.limit})
