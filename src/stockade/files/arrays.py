"""Images in tensors and NumPy arrays."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stockade.core.errors import require
from stockade.core.model import Framing
from stockade.files.pixels import check_range, check_size, checked
from stockade.files.source import Array, Batch, Job


class Layout(NamedTuple):
    """Which axis of an array of images is which."""

    channels: int
    size: tuple[int, int]
    channels_first: bool

    @classmethod
    def of(cls, shape: tuple[int, ...], channels: int | None, name: str, *, usually_first: bool) -> Layout:
        """NHW, or the usual one of NCHW and NHWC unless the other is clearly meant. `channels` are the model's."""
        advice = f"The shape of {name} is {shape}. Give {'N x C x H x W' if usually_first else 'N x H x W x C'}."
        require(len(shape) in (3, 4) and 0 not in shape[1:], advice)
        if len(shape) == 3:
            layout = cls(1, (shape[1], shape[2]), usually_first)
        else:
            first, last = cls(shape[1], (shape[2], shape[3]), True), cls(shape[3], (shape[1], shape[2]), False)
            layout = min(
                (first, last) if usually_first else (last, first),
                key=lambda option: 0 if option.channels == channels else min(max(option.channels - 3, 0), 2),
            )  # up to 3 channels are likely, 4 are possible, and more are doubtful
            require(layout.channels in (channels, *range(17)) or layout.channels < min(layout.size), advice)
        check_size(*layout.size, f"Each image of {name}")
        return layout

    @property
    def chunk(self) -> int:
        """How many images to handle at once. The cap is for tiny images that are about to be enlarged."""
        return max(1, min(2**19 // (self.channels * math.prod(self.size)), 64))

    def batch(self, pixels: Array, name: str) -> Batch:
        if pixels.ndim == 3:
            return checked(pixels[..., None], name)
        return checked(pixels.transpose(0, 2, 3, 1) if self.channels_first else pixels, name)


def as_array(values: Any) -> Array:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def ready_view(pixels: Tensor | Array, layout: Layout, channels: int | None, framing: Framing | None) -> Tensor | None:
    """The caller's own memory as checked NCHW pixels, if nothing about them has to change."""
    if isinstance(pixels, np.ndarray):
        if pixels.dtype not in (np.uint8, np.float32) or not pixels.flags.carray:  # torch cannot share the others
            return None
        pixels = torch.from_numpy(pixels)
    fits = channels in (None, layout.channels) and (framing is None or tuple(framing.size) == layout.size)
    if not (fits and pixels.is_cpu and pixels.dtype in (torch.uint8, torch.float32)):
        return None
    pixels = pixels.detach()
    if pixels.dtype == torch.float32:
        in_memory_order = sorted(range(pixels.ndim), key=pixels.stride, reverse=True)  # or aminmax makes a copy
        low, high = pixels.permute(in_memory_order).aminmax()
        check_range(float(low), float(high), "the data")
    if pixels.ndim == 3:
        return pixels[:, None]
    return pixels if layout.channels_first else pixels.permute(0, 3, 1, 2)


def array_jobs(pixels: Tensor | Array, layout: Layout, chosen: list[int]) -> Iterator[Job]:
    for start in range(0, len(chosen), layout.chunk):
        yield functools.partial(layout.batch, as_array(pixels[chosen[start : start + layout.chunk]]), "the data")
