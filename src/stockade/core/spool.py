"""Images kept on disk, so that memory does not grow with their number."""

import math
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from stockade.core.errors import DiskError


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DiskError(
            f"Images could not be kept in a temporary file: {error.strerror}. "
            "Set TMPDIR to a larger disk, or use --limit."
        ) from error


class Spool:
    """A list of equally shaped tensors in an anonymous temporary file. It is indexed like their stack."""

    def __init__(self, item_shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.item_shape, self.dtype = tuple(item_shape), dtype
        self._item_bytes = math.prod(item_shape) * dtype.itemsize
        self._count = 0
        with _explained():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the spool)
        weakref.finalize(self, self._file.raw.close)  # raw, so that a write that failed is not tried again

    def __len__(self) -> int:
        return self._count

    @property
    def shape(self) -> tuple[int, ...]:
        return self._count, *self.item_shape

    def extend(self, items: Tensor) -> None:
        assert items.shape[1:] == self.item_shape
        assert items.dtype == self.dtype
        with _explained():
            self._file.seek(self._count * self._item_bytes)
            self._file.write(items.cpu().contiguous().view(-1).numpy().data)
            self._file.flush()  # or a full disk would show only at the next read
        self._count += len(items)

    def __getitem__(self, rows: Tensor) -> Tensor:
        # Plain reads, since the pages of a memory map would stay resident.
        items = torch.empty(len(rows), *self.item_shape, dtype=self.dtype)
        for item, row in zip(items.numpy(), rows.tolist(), strict=True):
            self._file.seek(range(self._count)[row] * self._item_bytes)
            self._file.readinto(item.data)
        return items
