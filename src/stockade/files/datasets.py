"""Torch Datasets and DataLoaders, Hugging Face datasets, and plain lists of items."""

import functools
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, Subset, default_collate
lazy from PIL import Image

from stockade.core.errors import InputError, first_line, require
from stockade.files.arrays import Layout, as_array
from stockade.files.labels import parse_labels
from stockade.files.parquet import stored_picture
from stockade.files.pictures import decode
from stockade.files.sampling import Sample
from stockade.files.source import IMAGE_COLUMNS, LABEL_COLUMNS, Job, Labels, find_column, some


class DatasetReader:
    """A dataset shows its labels, and a stream its length, only as it is read. So `jobs` must run first."""

    def __init__(self, source: Any, sample: Sample, channels: int | None) -> None:
        self.source = source.dataset if _only_batches(source) else source
        self.sample, self.channels = sample, channels
        is_stream = isinstance(self.source, IterableDataset) or not hasattr(self.source, "__getitem__")
        self.total = len(self.source) if not is_stream and hasattr(self.source, "__len__") else None
        self.indices: list[int] = []  # of the images read, which from a stream are more than the sample
        self._values: list[Any] = []

    @property
    def notes(self) -> tuple[str, ...]:
        if not isinstance(self.source, DataLoader):
            return ()
        dropped = " It drops its last batch if that is not full." if self.source.drop_last else ""
        return (f"Indices count the images in the order in which the DataLoader gave them.{dropped}",)

    def jobs(self) -> Iterator[Job]:
        # Items are fetched in this thread alone: a dataset may share a file handle, or draw random numbers.
        try:
            for index, (image, label) in self._items():
                self.indices.append(index)
                value = as_array(label)
                self._values.append(value.item() if value.size == 1 else value.copy())
                yield _job(image, f"image {index}", self.channels)
        except InputError:
            raise
        except Exception as error:
            where = f"after image {self.indices[-1]}" if self.indices else "at the start"
            raise InputError(f"The dataset failed {where}, with {first_line(error)}. Repair it.") from error

    def positions(self) -> Tensor:
        """Which of the images read are the sample."""
        chosen = self.sample.of(self.indices[-1] + 1 if self.total is None else self.total)
        return torch.searchsorted(torch.tensor(self.indices), chosen)

    def labels(self) -> Labels | None:
        """Of all the images read."""
        if all(value is None for value in self._values):
            return None
        return parse_labels(
            self._values, len(self._values), _class_names(self.source), lambda at: f"image {self.indices[at]}"
        )

    def _items(self) -> Iterator[tuple[int, tuple[Any, Any]]]:
        if self.total is not None:
            return ((index, _image_and_label(self.source[index])) for index in self.sample.of(self.total).tolist())
        pairs: Iterator[Any] = map(_image_and_label, self.source)
        if isinstance(self.source, DataLoader) and self.source.batch_sampler is not None:
            pairs = (
                pair
                for images, labels in pairs
                for pair in zip(images, [None] * len(images) if labels is None else labels, strict=True)
            )
        return self.sample.candidates(pairs)


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Shuffling and random transforms draw from the global generators. Seed those, and put them back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _only_batches(loader: Any) -> bool:
    """Whether this is a DataLoader that gives its dataset's items as they are, and each once, shuffled or not."""
    if type(loader) is not DataLoader or loader.collate_fn is not default_collate or loader.batch_size is None:
        return False
    sampler: Any = loader.sampler
    if isinstance(loader.dataset, IterableDataset) or type(sampler) not in (SequentialSampler, RandomSampler):
        return False
    return len(sampler) == len(loader.dataset) and not getattr(sampler, "replacement", False)  # type: ignore[arg-type]


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        keys = [key for key in item if isinstance(key, str)]
        image, label = (find_column(keys, known, "The dataset") for known in (IMAGE_COLUMNS, LABEL_COLUMNS))
        require(image, f"The dataset's items have the keys {some(keys)}. They need 'image' and 'label'.")
        return item[image], item.get(label)
    if not isinstance(item, tuple | list):
        return item, None
    # In a longer item, the second part could as well be an index or a weight.
    require(len(item) in (1, 2), f"The dataset's items have {len(item)} parts. They must be (image, label).")
    return item[0], item[1] if len(item) == 2 else None


def _job(image: Any, name: str, channels: int | None) -> Job:
    if isinstance(image, Tensor | np.ndarray):
        require(image.ndim in (2, 3), f"The shape of {name} is {tuple(image.shape)}. Each item must be one image.")
        layout = Layout.of((1, *image.shape), channels, name, usually_first=isinstance(image, Tensor))
        return functools.partial(layout.batch, as_array(image)[None].copy(), name)  # a dataset may reuse its buffer
    if isinstance(image, dict | bytes):
        return functools.partial(decode, stored_picture(image, Path(), name), name)

    require(isinstance(image, Image.Image), f"The dataset gave a {type(image).__name__}. Give tensors or PIL images.")
    batch = decode(image, name)  # here, since two items may be one lazily loaded image
    return lambda: batch


def _class_names(dataset: Any) -> list[str] | None:
    """The names behind integer labels, as torchvision and Hugging Face keep them."""
    while isinstance(dataset, Subset | DataLoader):
        if isinstance(dataset, DataLoader) and dataset.collate_fn is not default_collate:
            return None  # it may renumber the labels, as may a target_transform
        dataset = dataset.dataset
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        return getattr(features.get(find_column(list(features), LABEL_COLUMNS, "The dataset")), "names", None)
    index_of = getattr(dataset, "class_to_idx", None)
    if not isinstance(index_of, Mapping) or getattr(dataset, "target_transform", None) is not None:
        return None
    return sorted(index_of, key=index_of.__getitem__) if sorted(index_of.values()) == [*range(len(index_of))] else None
