"""Random numbers that belong to an image, not to the batch it happens to be in."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_OFFSETS = 2**18
_STRIDE = np.uint64(0x9E3779B97F4A7C15)


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of SplitMix64 (Steele, Lea and Flood 2014)."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@functools.lru_cache(maxsize=8)
def _pool(normal: bool, length: int, device: torch.device) -> Tensor:
    draw = torch.randn if normal else torch.rand
    return draw(length, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu").to(device)


@dataclass(frozen=True, eq=False)
class Noise:
    """One stream for each row of a batch. A row's draws depend only on its key and on its own earlier draws.

    A draw is a window into a fixed pool of random numbers, at an offset hashed from the row's state. That is
    several times faster than generating them, and ample for search. Never use it for privacy noise or keys.
    """

    states: NDArray[np.uint64]  # shared with every subset, so that a stream never repeats itself
    rows: NDArray[np.int64]
    device: torch.device

    @classmethod
    def seeded(cls, seed: int, keys: Tensor, device: torch.device | str = "cpu") -> Noise:
        states = _scramble(np.full(len(keys), seed % 2**64, dtype=np.uint64) + _STRIDE)
        return cls(states, np.arange(len(keys)), torch.device(device)).fork(keys)

    def __getitem__(self, rows: Tensor | slice) -> Noise:
        return Noise(self.states, self.rows[rows if isinstance(rows, slice) else rows.cpu().numpy()], self.device)

    def fork(self, keys: Tensor) -> Noise:
        """New streams. Rows that repeat one image would draw alike; this parts those with different keys."""
        states = _scramble(self._advance() + keys.cpu().numpy().astype(np.uint64) * _STRIDE)
        return Noise(states, np.arange(len(states)), self.device)

    def uniform(self, *shape: int) -> Tensor:
        """A tensor of this shape for each row, in [0, 1)."""
        return self._draw(False, shape)

    def normal(self, *shape: int) -> Tensor:
        return self._draw(True, shape)

    def signs(self, *shape: int) -> Tensor:
        return torch.where(self.uniform(*shape) < 0.5, -1.0, 1.0)

    def integers(self, below: int, *shape: int) -> Tensor:
        return (self.uniform(*shape).double() * below).long()

    def _advance(self) -> NDArray[np.uint64]:
        self.states[self.rows] += _STRIDE
        return _scramble(self.states[self.rows])

    def _draw(self, normal: bool, shape: tuple[int, ...]) -> Tensor:
        size = math.prod(shape)
        pool = _pool(normal, _OFFSETS * (1 + math.ceil(size / _OFFSETS)), self.device)
        offsets = torch.from_numpy((self._advance() % np.uint64(_OFFSETS)).astype(np.int64)).to(self.device)
        return pool.unfold(0, size, 1)[offsets].view(len(self.rows), *shape)
