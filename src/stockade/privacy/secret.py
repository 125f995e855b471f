"""Random numbers that no seed repeats. Every bit comes from the operating system.

torch's CPU generator keeps only 32 bits of its seed, which is few enough to try them all.
"""

import os

import numpy as np
import torch
from torch import Tensor


def uniform(count: int) -> Tensor:
    """In float64, strictly between 0 and 1."""
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((bits + 0.5) / 2**52)


def gaussian(count: int, device: torch.device | str = "cpu") -> Tensor:
    return torch.special.ndtri(uniform(count).to(device))


def poisson_sample(count: int, rate: float) -> Tensor:
    """The positions that are taken, each by its own coin."""
    return (uniform(count) < rate).nonzero()[:, 0]


def radial(count: int, scale: float) -> Tensor:
    """With a density proportional to exp(-|b| / scale): any direction, and a length from Gamma(count, scale)."""
    direction = gaussian(count)
    return direction / direction.norm() * -uniform(count).log().sum() * scale
