"""Every way of naming data, read into `Images`."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stockade.core.errors import InputError, require
from stockade.core.images import Images
from stockade.core.model import Card, Framing
from stockade.files.arrays import Layout, array_jobs, ready_view
from stockade.files.class_names import read_classes
from stockade.files.datasets import DatasetReader, seeded_globals
from stockade.files.decoding import decode_all
from stockade.files.image_folder import list_files, open_folder
from stockade.files.label_table import open_table
from stockade.files.labels import Assignment, Classes, assign, check_class_count, note_on_unused, parse_labels
from stockade.files.npz import open_npz
from stockade.files.parquet import open_parquet
from stockade.files.pixels import check_size
from stockade.files.sampling import Sample
from stockade.files.source import Array, Labels, Source, check_count


class _Request(NamedTuple):
    sample: Sample
    channels: int | None
    framing: Framing | None
    classes: Classes
    count_classes: Callable[[tuple[int, ...]], int] | None


def read_images(
    source: object,
    *,
    card: Card | None = None,
    classes: str | Path | Sequence[str] | None = None,
    size: tuple[int, int] | None = None,
    limit: int | None = None,
    first: int | None = None,
    seed: int = 0,
    count_classes: Callable[[tuple[int, ...]], int] | None = None,
) -> Images:
    """Sample, decode and check a path, `(images, labels)`, a bare tensor, a Dataset or a DataLoader.

    `classes` and `size` override the model's `card`. `count_classes` gives the model's number of classes for an image
    shape (C, H, W); without it, the data defines the classes. `Images` are only sampled. See docs/data.md.
    """
    sample = Sample(limit, first, seed)
    if isinstance(source, Images):
        return source if sample.is_everything else source[sample.of(len(source))]

    card = card or Card()
    known = Classes(card.class_names, False) if classes is None else Classes(read_classes(classes), True)
    request = _Request(sample, card.channels, _framing(card, size), known, count_classes)
    if isinstance(source, str | PathLike):
        try:
            return _read_source(_open_path(Path(source).expanduser(), card.channels), request)
        except OSError as error:
            raise InputError(f"{error.filename or source} could not be read: {error.strerror or error}.") from error
    if isinstance(source, Tensor | np.ndarray):
        return _read_arrays(source, None, request)
    if isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[0], Tensor | np.ndarray):
        return _read_arrays(source[0], source[1], request)
    require(
        (isinstance(source, Iterable) or hasattr(source, "__getitem__")) and not isinstance(source, Mapping),
        f"A {type(source).__name__} cannot be the data. Give a path, (images, labels), a Dataset or a DataLoader.",
    )
    return _read_dataset(source, request)


def _framing(card: Card, size: tuple[int, int] | None) -> Framing | None:
    if size is None:
        return card.framing
    valid = isinstance(size, Sequence) and len(size) == 2 and all(isinstance(side, Integral) for side in size)
    require(valid and min(size) > 0, f"--size must be a height and a width above 0, not {size}.")
    height, width = size
    check_size(height, width, "--size")
    return replace(card.framing, size=(height, width)) if card.framing else Framing(size=(height, width))


def _open_path(path: Path, channels: int | None) -> Source:
    require(path.exists(), f"There is no file or folder {path}. Check the path.")
    if path.is_dir():
        listing = list(list_files(path))
        shards = [path / file for file in listing if file.lower().endswith(".parquet")]
        return open_parquet(shards) if shards else open_folder(path, listing)
    match path.suffix.lower():
        case ".npz":
            return open_npz(path, channels)
        case ".parquet":
            return open_parquet([path])
        case ".csv" | ".tsv" | ".txt":
            return open_table(path)
    raise InputError(f"{path} is no known kind of data. Give a folder of images, or a .csv, .parquet or .npz file.")


def _read_arrays(pixels: Tensor | Array, values: Any, request: _Request) -> Images:
    layout = Layout.of(tuple(pixels.shape), request.channels, "the images", usually_first=True)
    require(len(pixels), "The data holds no images.")
    require(
        values is not None or pixels.ndim == 4 or 3 not in (pixels.shape[0], pixels.shape[2]),
        f"The shape {tuple(pixels.shape)} could be one colour image or several grey ones. Give N x C x H x W.",
    )
    labels = None if values is None else parse_labels(values, len(pixels))
    source = Source(len(pixels), functools.partial(array_jobs, pixels, layout), labels)
    return _read_source(source, request, ready_view(pixels, layout, request.channels, request.framing))


def _read_source(source: Source, request: _Request, ready: Tensor | None = None) -> Images:
    """`ready` is all the pixels, where they need no decoding."""
    require(source.total, "The data holds no images.")
    check_count(source.total, "The data")
    assignment = assign(source.labels, request.classes)
    chosen = request.sample.of(source.total)
    indices = chosen.tolist()
    if ready is None:
        jobs = source.jobs(indices)
        store, changes = decode_all(jobs, len(chosen), request.channels, request.framing, exact=True)
        rows = torch.arange(len(chosen))
    else:
        store, changes, rows = ready, (), chosen
    files = None if source.files is None else tuple(source.files[index] for index in indices)
    images = Images(store=store, rows=rows, indices=chosen, labels=None, files=files, notes=source.notes + changes)
    return _labelled(images, source.labels, assignment, chosen, request)


def _read_dataset(dataset: object, request: _Request) -> Images:
    reader = DatasetReader(dataset, request.sample, request.channels)
    expected = min(filter(None, (reader.total, request.sample.limit, request.sample.first, math.inf)))
    with seeded_globals(request.sample.seed):
        store, changes = decode_all(reader.jobs(), expected, request.channels, request.framing)
    labels, rows = reader.labels(), reader.positions()
    require(
        labels is None or labels.values.dtype.kind != "U" or request.classes.names or request.sample.is_everything,
        "The dataset's labels are names, and a sample may lack some. Pass all of them, in order, as classes.",
    )
    indices = torch.tensor(reader.indices)[rows]
    images = Images(store=store, rows=rows, indices=indices, labels=None, notes=reader.notes + changes)
    return _labelled(images, labels, assign(labels, request.classes), rows, request)


def _labelled(images: Images, labels: Labels | None, assignment: Assignment, kept: Tensor, request: _Request) -> Images:
    """`kept` says which of the labels are those of `images`."""
    count = None if request.count_classes is None else request.count_classes(images.shape)
    check_class_count(labels, assignment, request.classes, count)
    unused = note_on_unused(assignment) if count is None and request.classes.from_user else ()
    return replace(
        images,
        labels=None if labels is None else torch.from_numpy(assignment.indices)[kept],
        class_names=assignment.names,
        notes=images.notes + assignment.notes + unused,
    )
