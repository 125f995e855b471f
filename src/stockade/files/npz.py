"""`.npz` archives. The images are streamed, and nothing is ever unpickled."""

import functools
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from stockade.core.errors import InputError, first_line, require
from stockade.files.arrays import Layout
from stockade.files.labels import parse_labels
from stockade.files.source import MAX_ARCHIVE_BYTES, MAX_TABLE_BYTES, Array, Job, Source, check_unpacked, some


def open_npz(path: Path, channels: int | None) -> Source:
    with _archive(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        require("images" in keys, f"{path} holds {some(keys)}. Save it with np.savez(file, images=..., labels=...).")
        with archive.open("images.npy") as file:
            shape, _, _ = _header(file, f"'images' in {path}", MAX_ARCHIVE_BYTES)
        layout = Layout.of(shape, channels, f"'images' in {path}", usually_first=False)
        values, names = (_whole(archive, key) if key in keys else None for key in ("labels", "class_names"))

    require(
        names is None or (names.ndim == 1 and names.dtype.kind in "USiu"),
        f"'class_names' in {path} must be a list of names, one for each class.",
    )
    if names is not None and names.dtype.kind == "S":
        names = np.char.decode(names, errors="replace")
    class_names = None if names is None else tuple(names)
    labels = None if values is None else parse_labels(values, shape[0], class_names)
    unused = [key for key in keys if key not in ("images", "labels", "class_names")]
    notes = (f"{path.name} has no 'labels'; it also holds {some(unused)}.",) if unused and labels is None else ()
    return Source(shape[0], functools.partial(_jobs, path, layout), labels, notes=notes)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as error:
        raise InputError(f"{path} is damaged or no .npz file ({first_line(error)}). Copy or save it again.") from error


def _header(file: IO[bytes], name: str, max_bytes: int) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Shape, whether the order is Fortran's, and type."""
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    require(
        not dtype.hasobject,
        f"{name} holds pickled objects, which are never loaded. Save numbers or text, with all images of one size.",
    )
    check_unpacked(math.prod(shape) * dtype.itemsize, name, max_bytes)
    return shape, is_fortran, dtype


def _whole(archive: zipfile.ZipFile, key: str) -> Array:
    with archive.open(f"{key}.npy") as file:
        _header(file, f"{key!r} in {archive.filename}", MAX_TABLE_BYTES)
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _chunks(path: Path, step: int) -> Iterator[Array]:
    """All the images, since only at their end does the archive's checksum show damage."""
    with _archive(path) as archive, archive.open("images.npy") as file:
        shape, is_fortran, dtype = _header(file, f"'images' in {path}", MAX_ARCHIVE_BYTES)
        whole = _whole(archive, "images") if is_fortran else None  # there, each image is spread over the whole file
        for start in range(0, shape[0], step):
            part = (min(step, shape[0] - start), *shape[1:])
            if whole is None:
                yield np.frombuffer(file.read(math.prod(part) * dtype.itemsize), dtype).reshape(part)
            else:
                yield whole[start : start + step]


def _jobs(path: Path, layout: Layout, chosen: list[int]) -> Iterator[Job]:
    wanted = set(chosen)
    for number, chunk in enumerate(_chunks(path, layout.chunk)):
        if rows := [row for row in range(len(chunk)) if number * layout.chunk + row in wanted]:
            yield functools.partial(layout.batch, chunk[rows], str(path))
