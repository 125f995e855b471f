"""A set of images with random access, wherever its pixels are kept."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stockade.core.spool import Spool

_MOST_BYTES = 2**30  # of images that we make, and hold in memory


def collected(chunks: Iterable[Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | Spool:
    """The chunks joined into this shape: in memory or, if that is large, on disk."""
    fits = math.prod(shape) * dtype.itemsize <= _MOST_BYTES
    store, start = torch.empty(shape, dtype=dtype) if fits else Spool(shape[1:], dtype), 0
    for chunk in chunks:
        if isinstance(store, Spool):
            store.extend(chunk)
        else:
            store[start : start + len(chunk)] = chunk
        start += len(chunk)
    return store


@dataclass(frozen=True, kw_only=True, eq=False)
class Images:
    """`rows`, `indices`, `labels` and `files` have one entry for each image."""

    store: Tensor | Spool  # NCHW; uint8, or float32 in [0, 1]
    rows: Tensor  # where each image lies in `store`
    indices: Tensor  # its index in the user's whole input, before any sampling
    labels: Tensor | None
    files: tuple[str, ...] | None = None
    class_names: tuple[str, ...] | None = None  # by class index
    notes: tuple[str, ...] = ()  # what reading did that a reviewer should know, such as resizing

    @classmethod
    def of(cls, pixels: Tensor | Spool, labels: Tensor | None) -> Images:
        everything = torch.arange(len(pixels))
        return cls(store=pixels, rows=everything, indices=everything, labels=labels)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        """Channels, height and width."""
        return tuple(self.store.shape[1:])

    def __getitem__(self, positions: Tensor | slice) -> Images:
        positions = torch.arange(len(self))[positions]
        return replace(
            self,
            rows=self.rows[positions],
            indices=self.indices[positions],
            labels=None if self.labels is None else self.labels[positions],
            files=None if self.files is None else tuple(self.files[at] for at in positions.tolist()),
        )

    def class_name(self, label: int) -> str:
        if label < 0:
            return "no answer (NaN)"
        return f"class {label}" if self.class_names is None else self.class_names[label]

    def pixels(self, device: torch.device | str = "cpu") -> Tensor:
        """A new float32 NCHW tensor in [0, 1]. Take a subset first where the set may be large."""
        stored = self.store[self.rows]
        # Divided before moving: CUDA multiplies by the reciprocal, which rounds differently.
        return (stored / 255 if stored.dtype == torch.uint8 else stored).to(device).contiguous()

    def chunks(self, values: int = 2**22) -> Iterator[Images]:
        """Consecutive subsets of about `values` pixel values each."""
        size = max(1, values // math.prod(self.shape))
        return (self[start : start + size] for start in range(0, len(self), size))

    def hashes(self) -> Iterator[bytes]:
        """SHA-256 of each image's float32 pixels."""
        return (hashlib.sha256(image).digest() for chunk in self.chunks() for image in chunk.pixels().numpy())

    def digest(self) -> str:
        """SHA-256 of the float32 pixels and then the labels, so equal data hashes equally from any format."""
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk.pixels().numpy().data)
        if self.labels is not None:
            digest.update(self.labels.contiguous().numpy().data)
        return digest.hexdigest()


def joined(first: Images, second: Images) -> Images:
    """A copy of both labelled sets, one after the other."""
    assert first.labels is not None
    assert second.labels is not None
    whole = first.store.dtype == second.store.dtype == torch.uint8
    chunks = (one.store[one.rows] if whole else one.pixels() for some in (first, second) for one in some.chunks())
    store = collected(chunks, (len(first) + len(second), *first.shape), torch.uint8 if whole else torch.float32)
    return Images.of(store, torch.cat([first.labels, second.labels]))
