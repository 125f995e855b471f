"""Checking a mean and a standard deviation, wherever they come from."""

import math
from collections.abc import Sequence

import torch

from stockade.core.errors import InputError, require
from stockade.core.numbers import parse_number

PerChannel = float | Sequence[float] | str

LARGEST_PLAUSIBLE = 2  # a mean or std above this describes pixels from 0 to 255


def per_channel(name: str, given: PerChannel | None) -> tuple[float, ...] | None:
    """The values of `name`, which is "mean" or "std", from a number, a sequence or text such as "0.5,0.4,0.3"."""
    if given is None:
        return None
    if isinstance(given, str):
        given = [parse_number(part) for part in given.split(",")]
    usage = f"{name} must be a number, or one number for each channel, not {given!r}."
    try:
        values = tuple(torch.as_tensor(given, dtype=torch.float64).flatten().tolist())
    except TypeError, ValueError, RuntimeError:
        raise InputError(usage) from None
    require(values and all(map(math.isfinite, values)), usage)
    require(name != "std" or min(values) > 0, f"std must be above 0, not {show(values)}. Use 1 for no scaling.")
    require(
        max(map(abs, values)) <= LARGEST_PLAUSIBLE,
        f"{name} {show(values)} looks meant for pixels from 0 to 255, but pixels lie in [0, 1] here. "
        f"Divide it by 255: {show([value / 255 for value in values])}",
    )
    return values


def show(values: Sequence[float] | None) -> str:
    return ",".join(f"{value:.4g}" for value in values) if values else "none"
