"""The one trigger-inversion loop. Each arm looks for one trigger, and all arms share each batch."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from stockade.attacks.losses import Loss
from stockade.backdoors.suspect import ANY, Suspect
from stockade.backdoors.trigger import Aim, Trigger
from stockade.core.classifier import Classifier
from stockade.core.problem import indices, pick, without

State = dict[str, Tensor]  # each has one row for each arm
_BLOCK_VALUES = 2**23  # of the images of the arms that go on together


class Step(NamedTuple):
    """One batch. Its tensors are arms x images x ..."""

    model: Classifier
    pixels: Tensor
    labels: Tensor
    logits: Tensor
    loss: Tensor  # each arm's mean
    gradient: Tensor  # of each stamped image's loss


class Style:
    """A way of searching: what a trigger is made of, the loss, one step, and what counts as small."""

    images: int  # for each arm, in a batch
    batches: int = 1  # in a round

    def start(self, suspect: Suspect, count: int) -> State:
        raise NotImplementedError

    def trigger(self, state: State) -> Trigger:
        """The present triggers, as arms x 1 x ..."""
        raise NotImplementedError

    def sample(self, suspect: Suspect, state: State) -> tuple[Tensor, Tensor]:
        positions = suspect.draw(state["target"], state["source"], self.images)
        return suspect.pixels[positions], suspect.labels[positions]

    def loss(self, state: State, labels: Tensor) -> Loss:
        return Loss(_misses, (state["target"].repeat_interleave(labels.shape[1]), labels.flatten()))

    def hits(self, state: State, step: Step) -> Tensor:
        answers, targets = step.logits.argmax(2), state["target"][:, None]
        return torch.where(targets == ANY, answers != step.labels, answers == targets)

    def update(self, state: State, step: Step) -> None:
        raise NotImplementedError

    def review(self, state: State, success: Tensor) -> None:
        """After each round."""

    def sizes(self, state: State) -> Tensor:
        """The size of the smallest trigger that works."""
        raise NotImplementedError

    def result(self, state: State) -> Trigger:
        return self.trigger(state)

    def finished(self, state: State) -> Tensor:
        return torch.zeros_like(state["target"], dtype=torch.bool)


def _misses(logits: Tensor, targets: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy towards the target or, without one, towards all the other classes together."""
    chances = logits.log_softmax(1)
    return -torch.where(targets == ANY, without(chances, labels).logsumexp(1), pick(chances, targets.clamp_min(0)))


def total(values: Tensor) -> Tensor:
    return values.flatten(1).sum(1)


def _block_size(suspect: Suspect, style: Style) -> int:
    return max(_BLOCK_VALUES // (style.images * math.prod(suspect.shape)), 1)


def arms_for(aims: Sequence[Aim], device: torch.device) -> State:
    columns = {name: [getattr(aim, name) for aim in aims] for name in ("target", "source")}
    return {
        name: torch.tensor([ANY if one is None else one for one in column], device=device)
        for name, column in columns.items()
    }


@dataclass(frozen=True, eq=False)
class Inversion:
    suspect: Suspect
    style: Style
    state: State
    model: Classifier

    @classmethod
    def blocks(
        cls, suspect: Suspect, style: Style, arms: State, most: int | None = None, model: Classifier | None = None
    ) -> Iterator[Inversion]:
        """Fresh searches for the arms, as many together as memory allows."""
        size = most or _block_size(suspect, style)
        for start in range(0, len(arms["target"]), size):
            state = {name: value[start : start + size] for name, value in arms.items()}
            state["rounds"] = torch.zeros(len(state["target"]), device=suspect.device)
            yield cls(suspect, style, state | style.start(suspect, len(state["target"])), model or suspect.fast)

    def __len__(self) -> int:
        return len(self.state["target"])

    def __getitem__(self, rows: Tensor | list[int]) -> Inversion:
        return replace(self, state={name: value[rows] for name, value in self.state.items()})

    def __add__(self, other: Inversion) -> Inversion:
        return replace(self, state={name: torch.cat([value, other.state[name]]) for name, value in self.state.items()})

    @property
    def aims(self) -> list[Aim]:
        pairs = zip(self.state["target"].tolist(), self.state["source"].tolist(), strict=True)
        return [Aim(None if target == ANY else target, None if source == ANY else source) for target, source in pairs]

    @property
    def sizes(self) -> Tensor:
        return self.style.sizes(self.state)

    @property
    def triggers(self) -> Trigger:
        return self.style.result(self.state)

    def smallest(self, count: int) -> Inversion:
        """The arms with the smallest triggers, in their own order."""
        return self[self.sizes.argsort(stable=True)[:count].sort().values]

    def run(self, rounds: int, tick: Callable[[int], object] = int) -> Inversion:
        """Go on for so many rounds, or until every arm has finished. `tick` is told the arms of each round."""
        size = _block_size(self.suspect, self.style)
        for _ in range(rounds):
            going = indices(~self.style.finished(self.state))
            if len(going) == len(self) <= size:
                self._round()
            else:
                for rows in going.split(size) if len(going) else ():
                    part = self[rows]
                    part._round()
                    for name, value in part.state.items():
                        self.state[name][rows] = value
            tick(len(self))
        return self

    def _round(self) -> None:
        style, state, hits = self.style, self.state, []
        for _ in range(style.batches):
            pixels, labels = style.sample(self.suspect, state)
            stamped = style.trigger(state)(pixels)
            logits, loss, gradient = self.model.slope(stamped.flatten(0, 1), style.loss(state, labels))
            logits, loss = logits.unflatten(0, labels.shape), loss.view(labels.shape).mean(1)
            step = Step(self.model, pixels, labels, logits, loss, gradient.view_as(pixels))
            hits.append(style.hits(state, step))
            style.update(state, step)
        state["rounds"] = state["rounds"] + 1
        style.review(state, torch.cat(hits, 1).float().mean(1))


def heats(blocks: Iterator[Inversion], rounds: int, keep: int, tick: Callable[[int], object] = int) -> Inversion:
    """Give every arm so many rounds, and keep only those with the smallest triggers."""
    best = None
    for block in blocks:
        block.run(rounds, tick)
        best = (block if best is None else best + block).smallest(keep)
    assert best is not None
    return best
