"""Adversarial examples as files and as pictures."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy from PIL import Image

from stockade.core.errors import require
from stockade.core.images import Images
from stockade.core.tally import Tally


def write_npz(tally: Tally, path: Path) -> None:
    positions = tally.broken_positions
    originals = tally.images[positions]
    columns = {
        "indices": originals.indices.numpy(),
        "labels": tally.labels[positions].numpy(),
        "predictions": tally.predictions[positions].numpy(),
        "distances": tally.distances[positions].numpy(),
    }
    write_images(path, columns, originals, (examples for _, examples in tally.example_chunks()), torch.float32)


def write_images(
    path: Path, columns: dict[str, Any], like: Images, chunks: Iterable[Tensor], dtype: torch.dtype
) -> None:
    """The same file as `numpy.savez` would write, without holding all the images at once."""
    if like.files is not None:
        columns = columns | {"files": np.array(like.files, dtype=str)}
    shape, kind = (len(like), *like.shape[1:], like.shape[0]), torch.empty(0, dtype=dtype).numpy().dtype
    with zipfile.ZipFile(path, "w") as archive:
        for name, column in columns.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, np.asarray(column))
        with archive.open("images.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, {"descr": kind.str, "fortran_order": False, "shape": shape})
            for chunk in chunks:
                member.write(chunk.permute(0, 2, 3, 1).numpy().tobytes())


def write_set(path: Path, images: Images, **columns: Any) -> None:
    """As `--data` reads it. 8-bit images stay 8-bit."""
    columns = {"indices": images.indices.numpy()} | columns
    columns |= {} if images.labels is None else {"labels": images.labels.numpy()}
    write_images(path, columns, images, (chunk.store[chunk.rows] for chunk in images.chunks()), images.store.dtype)


def check_png(channels: int) -> None:
    require(channels in (1, 3), f"PNG files need 1 or 3 channels, and these images have {channels}. Leave out --png.")


def write_pngs(tally: Tally, folder: Path) -> None:
    """INDEX.png for each example that the judge found still adversarial, and within budget, in 8 bits."""
    folder.mkdir()
    for positions, examples in tally.example_chunks():
        originals = tally.images[positions]
        rounded = tally.threats[0].round_to_8_bits(originals.pixels(), examples)
        for index, image, works in zip(originals.indices, rounded, tally.broken_in_8_bits[positions], strict=True):
            if works:
                picture(image).save(folder / f"{int(index)}.png")


def picture(pixels: Tensor) -> Image.Image:
    """A CHW image in [0, 1]. With other than three channels, their mean in grey."""
    levels = (pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels.mean(0)).mul(255).round()
    return Image.fromarray(levels.to(torch.uint8).numpy())
