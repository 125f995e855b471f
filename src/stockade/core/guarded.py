"""A model behind guards: detectors that may reject an image, and stages that change it or how it is classified."""

import functools
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from stockade.core.classifier import with_gradient_of
from stockade.core.features import capturing
from stockade.core.model import Card, Model, digest_of
from stockade.core.outputs import Forward, Readout
from stockade.core.threats import TINY
from stockade.core.tuning import LazyCopy
from stockade.core.verdicts import OwnVerdict


@dataclass(eq=False)
class Bare:
    """The model without its guards, as a guard calls it. It answers for `images` only once, whoever asks."""

    forward: Forward  # pixels to logits
    module: nn.Module  # what `forward` runs, for reading its layers
    batch_size: int
    images: Tensor | None = None
    logits: Tensor | None = None

    def __call__(self, pixels: Tensor) -> Tensor:
        if pixels is self.images and self.logits is not None:
            return self.logits
        logits = torch.cat([self.forward(part) for part in pixels.split(self.batch_size)])
        self.logits = logits if pixels is self.images else self.logits
        return logits

    def read(self, pixels: Tensor, layers: Sequence[str] = (), head: str | None = None) -> list[Tensor]:
        """The outputs of `layers`, which are in running order, then the input of `head`. Names are the network's."""
        find, hidden = self.module.get_submodule("network").get_submodule, list[Tensor]()
        with ExitStack() as hooks:
            outputs = hooks.enter_context(capturing(list(map(find, layers))))
            if head is not None:
                hooks.enter_context(find(head).register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0])))
            logits = self.forward(pixels)
        self.logits = logits if pixels is self.images else self.logits
        return [part[: len(pixels)].float() for part in (*outputs, *hidden)]  # `forward` may have doubled a lone image


class State(nn.Module):
    """What a guard has learned: any tensors by name, a network, and the JSON that the network is built from."""

    def __init__(self, layout: dict[str, Any] | None = None, net: nn.Module | None = None, **tensors: Tensor) -> None:
        super().__init__()
        self.layout, self.net = layout or {}, net
        self.add(**tensors)

    def add(self, **tensors: Tensor) -> State:
        for name, value in tensors.items():
            self.register_buffer(name, value.detach())
        return self


@dataclass(eq=False)
class Context:
    """What a guard may use in one call."""

    model: Bare
    state: Any
    device: torch.device
    rest: Forward | None = None  # for `classify`: the later guards, then the model; for `respond`: the earlier ones
    fast: Forward | None = None  # for `respond`: the same, rough and with gradients, to search on
    searching: bool = False  # for an attack's gradient, a cheaper estimate will do
    memo: dict[str, Tensor] = field(default_factory=dict)  # shared by this guard's verbs, for these images
    drawn: Callable[[], object] = lambda: None  # told when the guard turns out to be random

    @functools.cached_property
    def generator(self) -> torch.Generator:
        """From the operating system, so that no seed in a report tells an attacker the draws."""
        self.drawn()
        return torch.Generator(self.device).manual_seed(secrets.randbits(63))

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def integers(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self.generator, device=self.device)

    def behind(self, pixels: Tensor) -> Tensor:
        return (self.rest or self.model)(pixels)


class Guard(nn.Module):
    """A method with what it has learned. docs/guards.md lists the verbs that a method may have."""

    threshold: Tensor
    spread: Tensor  # of clean images' scores

    def __init__(self, method: Any, state: State, record: dict[str, Any]) -> None:
        super().__init__()
        self.method, self.state, self.record = method, state, record
        if self.has("score"):
            self.register_buffer("threshold", torch.tensor(float(getattr(method, "threshold", 0))))
            self.register_buffer("spread", torch.tensor(1.0))

    def has(self, verb: str) -> bool:
        return hasattr(self.method, verb)

    @property
    def decides(self) -> bool:
        """Whether it has a say in the label, or in whether an image is rejected."""
        relabels = self.has("respond") and not getattr(self.method, "keeps_label", False)
        return relabels or any(map(self.has, ("purify", "score", "classify", "p_value")))

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        """Higher is more suspect, and no score at all most of all."""
        return self.method.score(pixels, context).to(pixels).reshape(len(pixels)).nan_to_num(1e30, 1e30, -1e30)

    def excess(self, pixels: Tensor, context: Context) -> Tensor:
        """Above 0, the image is rejected."""
        return (self.score(pixels, context) - self.threshold) / self.spread


def with_label(answers: Tensor, labels: Tensor) -> Tensor:
    """Probabilities whose largest is the label's, by a margin that a logarithm cannot round away."""
    own, places = answers.gather(1, labels[:, None]), labels[:, None]
    best, rival = answers.scatter(1, places, -1).max(1, keepdim=True)
    swapped = answers.scatter(1, rival, own.minimum(best)).scatter_(1, places, own.maximum(best))
    tied = own.maximum(best) - swapped.scatter(1, places, -1).amax(1, keepdim=True) < 5e-7
    return swapped.scatter_add(1, places, 1e-6 * tied) / (1 + 1e-6 * tied)


Reading = Callable[[Guard, Tensor, Context], Tensor]


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Guards, input side first, in front of one form of the bare model."""

    guards: Sequence[Guard]
    forward: Forward
    module: nn.Module
    searching: bool = False
    identity: bool = False  # on the backward pass, the guards change nothing
    drawn: Callable[[], object] = lambda: None
    fast: Forward | None = None  # a rough form of the bare model

    @property
    def front(self) -> Pipeline:
        """Without the guards that change the answer."""
        return replace(self, guards=[guard for guard in self.guards if not guard.has("respond")])

    def bare(self, pixels: Tensor) -> Bare:
        size = max(2 ** (16 if pixels.is_cpu else 22) // pixels[0, 0].numel(), 2)  # keeps a CPU pass in cache
        return Bare(self.forward, self.module, size, pixels)

    def walk(
        self, pixels: Tensor, verb: str | None = None, read: Reading = Guard.excess
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits, and a reading from each guard that has `verb`, of the images as they reach it."""
        if any(guard.has("respond") for guard in self.guards):
            logits, readings = self.front.walk(pixels, verb, read)
            answers = self._responded(pixels.detach(), logits.detach())
            return with_gradient_of(answers.clamp_min(TINY).log(), logits.log_softmax(1)), readings
        bare, readings = self.bare(pixels), []
        for number, guard in enumerate(self.guards):
            context = Context(bare, guard.state, pixels.device, searching=self.searching, drawn=self.drawn)
            context.rest = replace(self, guards=self.guards[number + 1 :]).logits
            if verb is not None and guard.has(verb):
                readings.append(read(guard, pixels, context))
            if guard.has("classify"):  # no detector comes after one of these
                return self._changed(guard.method.classify, pixels, context, context.behind), readings
            if guard.has("purify"):
                bare = self.bare(pixels := self._purified(guard, pixels, context))
        return bare(pixels), readings

    def logits(self, pixels: Tensor) -> Tensor:
        return self.walk(pixels)[0]

    def columns(self, pixels: Tensor) -> Tensor:
        """From one draw: the logits, then a column for each detector that is above 0 where it rejects the image."""
        logits, excesses = self.walk(pixels, "score")
        return torch.cat([logits, *(excess[:, None] for excess in excesses)], 1)

    @torch.no_grad()
    def answer(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the detectors' columns, for any number of images."""
        columns = torch.cat([self.columns(part) for part in pixels.split(self.bare(pixels).batch_size)])
        classes = columns.shape[1] - sum(guard.has("score") for guard in self.guards)
        return columns[:, :classes], columns[:, classes:]

    def serve(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities that a client gets, and whether each image is rejected."""
        logits, excesses = self.front.answer(pixels)
        return self._responded(pixels, logits), (excesses > 0).any(1)

    @torch.no_grad()
    def _responded(self, pixels: Tensor, logits: Tensor) -> Tensor:
        front, answers = self.front, with_label(logits.softmax(1), logits.argmax(1))
        plain = not any(guard.has("purify") or guard.has("classify") for guard in self.guards)
        fast = self.fast if plain and self.fast else replace(front, identity=True, searching=True).logits
        for guard in (guard for guard in self.guards if guard.has("respond")):
            context = Context(self.bare(pixels), guard.state, pixels.device, front.logits, fast, drawn=self.drawn)
            changed = guard.method.respond(pixels, answers, context).to(answers)
            answers = with_label(changed, answers.argmax(1)) if getattr(guard.method, "keeps_label", False) else changed
        return answers

    @torch.no_grad()
    def p_values(self, pixels: Tensor) -> list[float]:
        if not any(guard.has("p_value") for guard in self.guards):
            return []
        return list(map(float, self.walk(pixels, "p_value", lambda guard, *given: guard.method.p_value(*given))[1]))

    def purified(self, pixels: Tensor) -> Tensor:
        """The images as the next guard would get them."""
        for guard in self.guards:
            pixels = self._purified(guard, pixels, Context(self.bare(pixels), guard.state, pixels.device))
        return pixels

    def _purified(self, guard: Guard, pixels: Tensor, context: Context) -> Tensor:
        return self._changed(guard.method.purify, pixels, context, torch.clone) if guard.has("purify") else pixels

    def _changed(
        self, verb: Callable[[Tensor, Context], Tensor], pixels: Tensor, context: Context, plain: Forward
    ) -> Tensor:
        """`plain` is what happens without the guard."""
        if not (self.identity and pixels.requires_grad):
            return verb(pixels, context).to(pixels)
        with torch.no_grad():
            result = verb(pixels.detach(), context).to(pixels)
        return with_gradient_of(result, plain(pixels))


class Guarded(Model):
    """`forward` gives the logits behind the guards, and `rejects` whether a detector refuses each image."""

    def __init__(
        self, network: nn.Module, card: Card, edits: Iterable[nn.Module], guards: Iterable[Guard], readout: Readout
    ) -> None:
        super().__init__(network, card, edits)
        self.guards: Any = nn.ModuleList(guards).eval()
        self.readout, self._fast = readout, LazyCopy()

    def with_card(self, card: Card) -> Guarded:
        return Guarded(self.network, card, self.edits, self.guards, self.readout)

    def unguarded(self) -> Model:
        """The same network and edits, not a copy."""
        return super().with_card(self.card)

    def train(self, mode: bool = True) -> Guarded:
        super().train(mode)
        self.guards.eval()  # what they learned is fixed
        return self

    @property
    def stages(self) -> list[Guard]:
        own = hasattr(self.network, "rejects")
        return [*([Guard(OwnVerdict(super().rejects), State(), {"id": "rejects"})] if own else []), *self.guards]

    @property
    def pipeline(self) -> Pipeline:
        def fast(pixels: Tensor) -> Tensor:
            return self._fast.of(self.unguarded, self.readout, self.network, pixels)(pixels)

        return Pipeline(self.stages, functools.partial(self.readout.logits, super().forward), self, fast=fast)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.pipeline.logits(pixels) if len(pixels) else pixels.new_zeros(0, self.readout.classes)

    def answer(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the rejections, from the same draw. It costs less than asking for each."""
        logits, excesses = self.pipeline.answer(pixels) if len(pixels) else (self(pixels),) * 2
        return logits, (excesses > 0).any(1)

    def probabilities(self, pixels: Tensor) -> Tensor:
        """As a client gets them, with exact zeros where a guard gives those. A rejected image gets only zeros."""
        if not len(pixels):
            return self(pixels)
        answers, rejected = self.pipeline.serve(pixels)
        return answers.masked_fill(rejected[:, None], 0)

    def rejects(self, pixels: Tensor) -> Tensor:
        excesses = self.pipeline.front.answer(pixels)[1] if len(pixels) else self(pixels)
        return (excesses > 0).any(1)

    def p_values(self, pixels: Tensor) -> list[float]:
        """From each guard that tests a whole set of images: how often clean sets would look this unusual."""
        return self.pipeline.p_values(pixels)

    def digest(self) -> str:
        """Of the bare model's digest, and each guard's record and tensors."""
        return digest_of([super().digest(), *(guard.record for guard in self.guards)], self.guards)
