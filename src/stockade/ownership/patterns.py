"""Pictures and labels that follow from a key alone. Key files depend on these, so they never change."""

import torch
from torch import Tensor

from stockade.core.keys import Key

_PERIODS = (3, 4, 5, 6)


def enlarged(cells: Tensor, height: int, width: int) -> Tensor:
    """In whole numbers, since interpolation may round differently in another release of PyTorch."""
    rows, columns = (
        torch.arange(side) * own // side for own, side in zip(cells.shape[-2:], (height, width), strict=True)
    )
    return cells[..., rows[:, None], columns]


def textures(key: Key, count: int, shape: tuple[int, ...]) -> Tensor:
    """8-bit images, each a small random tile repeated. Pooling keeps a texture, where it would average noise away."""
    channels, height, width = shape
    tiles = key.integers("tiles", 256, count, channels, max(_PERIODS), max(_PERIODS)).to(torch.uint8)
    periods = torch.tensor(_PERIODS)[key.integers("periods", len(_PERIODS), count, 2)]
    cell = max(min(height, width) // 32, 1)
    rows, columns = torch.arange(height) // cell, torch.arange(width) // cell
    pairs = zip(tiles, periods, strict=True)
    return torch.stack([tile[:, rows[:, None] % down, columns % across] for tile, (down, across) in pairs])


def mosaics(key: Key, count: int, shape: tuple[int, ...]) -> Tensor:
    """8-bit images of a few large cells, each at full or no strength in each channel."""
    channels, height, width = shape
    side = 4 if channels > 1 else 7  # about 48 bits in either case, so that no two are alike
    return enlarged(255 * key.integers("mosaics", 2, count, channels, side, side).to(torch.uint8), height, width)


def keyed_labels(key: Key, count: int, classes: int, unlike: Tensor | None = None) -> Tensor:
    """Independent and uniform: over all classes, or over those other than `unlike`."""
    if unlike is None:
        return key.integers("labels", classes, count)
    return (unlike + 1 + key.integers("labels", classes - 1, count)) % classes
