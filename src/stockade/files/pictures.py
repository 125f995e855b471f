"""Decoding one image file. Pillow is imported on first use."""

import functools
import io
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from stockade.core.errors import InputError, first_line, require
from stockade.files.pixels import ALPHA_DROPPED, check_size, checked
from stockade.files.source import Array, Batch, Job

# Pillow keeps only the high bytes of 16-bit colour. Decoding again in the other byte order gives the low ones.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTES = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in _OTHER_ORDER.items()
} | {"LA;16B": "RGBA"}


def file_jobs(folder: Path, files: Sequence[str], chosen: list[int]) -> Iterator[Job]:
    return (functools.partial(decode, folder / files[index], str(folder / files[index])) for index in chosen)


def decode(picture: Path | bytes | Image.Image, name: str) -> Batch:
    """An upright image, in grey or RGB, with all the precision that it has."""
    try:
        if not isinstance(picture, Path | bytes):
            return _batch(picture, name)
        with _open(picture) as image:
            check_size(image.height, image.width, name)
            return _batch(image, name, _low_bytes(picture) if _raw_mode(image) in _LOW_BYTES else None)
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is damaged, or no image in a known format. Convert or remove it.") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"{name} could not be decoded ({first_line(error)}). Replace or remove it.") from error


@functools.cache
def _formats() -> list[str]:
    Image.preinit()  # the common formats, so that they are tried first
    Image.init()
    return [name for name in Image.ID if name != "EPS"]  # PostScript is a program, which Pillow would run


def _open(picture: Path | bytes) -> Any:
    return Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture, formats=_formats())


def _raw_mode(image: Image.Image) -> object:
    """How the file packs its pixels. Pillow knows it only until they are loaded."""
    arguments = next((tile[3] for tile in getattr(image, "tile", None) or ()), None)
    return arguments[0] if isinstance(arguments, tuple) and arguments else arguments


def _low_bytes(picture: Path | bytes) -> Array:
    with _open(picture) as image:
        raw_mode = str(_raw_mode(image))
        other = _LOW_BYTES[raw_mode]
        image.tile = [
            tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:])) for tile in image.tile
        ]
        values = np.asarray(ImageOps.exif_transpose(image))
    return values[..., 1:2] if raw_mode == "LA;16B" else values[..., :3]


def _batch(image: Image.Image, name: str, low_bytes: Array | None = None) -> Batch:
    changes = []
    file_format, is_12_bit = image.format, _raw_mode(image) == "I;12"
    if file_format != "MPO" and getattr(image, "is_animated", False):  # MPO is a camera's JPEG with a preview
        changes.append("Only the first of several frames was read")
    image.load()  # a TIFF turns itself upright here
    if image.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9):
        image = ImageOps.exif_transpose(image)
        changes.append("The EXIF orientation was applied")
    if image.has_transparency_data:
        changes.append(ALPHA_DROPPED)

    if low_bytes is not None:
        pixels = np.asarray(image)[..., : low_bytes.shape[2]].astype(np.uint16) << 8 | low_bytes
    elif is_12_bit:
        pixels = np.asarray(image) / 4095
    elif image.mode == "I":
        require(file_format in ("PNG", "PPM"), f"{name} has signed or 32-bit pixels of unknown scale. Save it as PNG.")
        pixels = np.asarray(image).astype(np.uint16)
    elif image.mode in ("L", "RGB", "F") or image.mode.startswith("I;16"):
        pixels = np.asarray(image)
    elif image.mode in ("1", "LA"):
        pixels = np.asarray(image.convert("L"))
    else:
        if image.mode != "RGBA":
            changes.append(f"{'Palette' if image.mode in ('P', 'PA') else image.mode} colours were turned to RGB")
        # By way of RGBA, or Pillow warns about transparent palettes.
        pixels = np.asarray((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))
    return checked(np.atleast_3d(pixels)[None], name, tuple(changes))
