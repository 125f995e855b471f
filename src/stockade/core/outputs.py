"""Reading a model's output as logits, whatever it ends in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stockade.core.errors import require
from stockade.core.threats import TINY

OutputKind = Literal["logits", "softmax", "log-softmax", "sigmoid", "one-hot"]
Forward = Callable[[Tensor], Tensor]

_SQUASHES: dict[str, OutputKind] = {
    "softmax": "softmax",
    "special_softmax": "softmax",
    "sigmoid": "sigmoid",
    "special_expit": "sigmoid",
    "argmax": "one-hot",
}


class _SquashWatcher(TorchFunctionMode):
    """Remembers the last softmax, sigmoid or argmax that ran, and what went into it."""

    last: tuple[OutputKind, Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and (kind := _SQUASHES.get(getattr(func, "__name__", ""))):
            self.last = kind, args[0], result
        return result


def _watch(forward: Forward, pixels: Tensor) -> tuple[Tensor, OutputKind | None, Tensor | None]:
    """The output and, if it is just a squashed form of some logits that the model computed, its kind and those."""
    with _SquashWatcher() as watcher:
        output = _rows(forward(pixels), len(pixels))
    if watcher.last is None or watcher.last[1].numel() % len(pixels):
        return output, None, None
    kind, before, after = watcher.last
    before, values = _rows(before, len(pixels)), output.detach()
    if kind == "one-hot":
        if before.shape == output.shape:
            chosen = torch.zeros_like(values).scatter_(1, before.argmax(1, keepdim=True), 1)
            if torch.equal(chosen, (values > values.amin(1, keepdim=True)).float()):
                return output, kind, before
        return output, None, None
    after = _rows(after.detach(), len(pixels))
    if kind == "sigmoid" and (after.shape[1], output.shape[1]) == (1, 2):  # the two columns are 1 - p and p
        for order in ([0, 1], [1, 0]):
            if torch.equal(torch.cat([1 - after, after], 1)[:, order], values):
                return output, "softmax", torch.cat([torch.zeros_like(before), before], 1)[:, order]
    if after.shape == output.shape and (kind == "sigmoid" or ((after.sum(1) - 1).abs() < 0.02).all()):
        if torch.equal(after, values):
            return output, kind, before
        if kind == "softmax" and torch.allclose(after, values.exp(), atol=1e-5):
            return output, "log-softmax", before
    return output, None, None


def _rows(output: Tensor, count: int) -> Tensor:
    return output.reshape(count, -1).float()


@dataclass(frozen=True)
class Readout:
    """What the model's outputs are. A single output is read as two classes."""

    kind: OutputKind
    outputs: int
    intercepted: bool = False  # whether the logits can be had from inside the model
    ruled_out: tuple[int, ...] = ()  # classes that the model masks with a huge negative constant

    @property
    def classes(self) -> int:
        return max(self.outputs, 2)

    @classmethod
    def detect(cls, forward: Forward, probe: Tensor, kind: OutputKind | None = None) -> Readout:
        """Look at the model's last operation and, failing that, at its values. A given `kind` is only checked."""
        kinds = get_args(OutputKind)
        require(kind is None or kind in kinds, f"outputs must be one of {', '.join(kinds)}, not {kind!r}.")
        output, seen, before = _watch(forward, probe)
        require(
            output.shape[1] > 1 or seen in (None, "sigmoid"),
            "The model takes a softmax over a single output, which says nothing. Remove it, or use a sigmoid.",
        )
        in_unit_range = bool(((output >= 0) & (output <= 1)).all())
        if kind is not None:
            fits = in_unit_range or kind not in ("softmax", "sigmoid")
            require(fits, f"The model's outputs leave [0, 1], so they are not from a {kind}. Leave out --outputs.")
        elif seen is not None:
            kind = seen
        elif output.shape[1] == 1:
            # The two readings put the boundary in different places, so a guess could give a wrong accuracy.
            require(
                not in_unit_range,
                "The model's single output lies in [0, 1]. Say --outputs sigmoid if it is a probability, "
                "or --outputs logits if the boundary is at 0.",
            )
            kind = "logits"
        elif in_unit_range and _sums_to_one(output):
            kind = "softmax"
        else:
            kind = "log-softmax" if _sums_to_one(output.exp()) else "logits"
        logits = output if before is None or kind == "logits" else before
        masked = ((logits == logits[0]) & (logits <= -1e4)).all(0) & (logits.shape[1] > 2)
        return cls(kind, output.shape[1], before is not None, tuple(masked.nonzero().flatten().tolist()))

    def logits(self, forward: Forward, pixels: Tensor) -> Tensor:
        """The logits from before the final squash, which rounds confident answers to exactly 0 and 1."""
        if self.kind == "logits":
            logits = _rows(forward(pixels), len(pixels))
        else:
            output, _, before = _watch(forward, pixels)
            logits = self._undo(output) if before is None else before
        if self.ruled_out:  # just below the rest, or their size would swamp every tolerance
            places = torch.tensor(self.ruled_out, device=logits.device)
            lowest = logits.detach().index_fill(1, places, torch.inf).amin(1, keepdim=True)
            logits = logits.index_copy(1, places, (lowest - 1).expand(-1, len(places)))
        return torch.cat([torch.zeros_like(logits), logits], 1) if self.outputs == 1 else logits

    def predictions(self, output: Tensor, count: int) -> Tensor:
        """The classes as the user's own code would read them. An output with a NaN is class -1, always wrong."""
        output = _rows(output, count)
        boundary = 0.5 if self.kind == "sigmoid" else 0.0
        classes = (output[:, 0] > boundary).long() if self.outputs == 1 else output.argmax(1)
        return classes.masked_fill(output.isnan().any(1), -1)

    def _undo(self, output: Tensor) -> Tensor:
        if self.kind == "log-softmax":
            return output.clamp_min(-1e4)
        logarithm = output.clamp_min(TINY).log()
        return logarithm - (1 - output).clamp_min(2**-25).log() if self.kind == "sigmoid" else logarithm


def _sums_to_one(rows: Tensor) -> bool:
    return bool(((rows.sum(1) - 1).abs() < 1e-4).all())
