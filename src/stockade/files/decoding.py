"""Running decoding jobs in a few threads, and gathering their pixels with flat memory."""

import math
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from stockade.core.errors import DiskError, InputError, require
from stockade.core.model import Framing
from stockade.core.progress import progress
from stockade.core.spool import Spool
from stockade.files.pixels import conform, grey_to_rgb
from stockade.files.source import Batch, Job

MAX_RESIDENT_BYTES = 2**25  # a set up to this size ends as a tensor, a larger one stays on disk
THREADS = min(4, os.cpu_count() or 1)


def decode_all(
    jobs: Iterable[Job], total: float, channels: int | None, framing: Framing | None, *, exact: bool = False
) -> tuple[Tensor | Spool, tuple[str, ...]]:
    """The NCHW pixels of all jobs in order, and notes on what was changed. `total` is a guess unless `exact`."""
    gathered = _Gathered()
    with progress("Reading images", total) as report, ThreadPoolExecutor(THREADS) as pool:
        for batch in _in_order(pool.submit(lambda job: conform(job(), channels, framing), job) for job in jobs):
            if exact and gathered.spool is None:
                _check_room(total * math.prod(batch.pixels.shape[1:]) * batch.pixels.itemsize)
            report(gathered.add(batch))
    spool = gathered.spool
    if spool is None:
        raise InputError("The data holds no images.")
    notes = tuple(f"{change}; for example {name}." for change, name in gathered.changes.items())
    is_small = math.prod(spool.shape) * spool.dtype.itemsize <= MAX_RESIDENT_BYTES
    return spool[torch.arange(len(spool))] if is_small else spool, notes


def _check_room(size: float) -> None:
    """Filling the disk would take long, and harm other programs."""
    folder = tempfile.gettempdir()
    if size > MAX_RESIDENT_BYTES and size > (free := shutil.disk_usage(folder).free):
        raise DiskError(
            f"The decoded images need {size / 2**20:,.0f} MiB, and {folder} has {free / 2**20:,.0f} MiB free. "
            "Set TMPDIR to a larger disk, or use --limit or a smaller --size."
        )


def _in_order(futures: Iterator[Future[Batch]]) -> Iterator[Batch]:
    """Unlike `Executor.map`, this submits only a few jobs ahead."""
    pending: deque[Future[Batch]] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) > 2 * THREADS:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


class _Gathered:
    """A spool that is grey until a colour image arrives, and uint8 until a finer one does."""

    def __init__(self) -> None:
        self.spool: Spool | None = None
        self.first_name = ""
        self.changes: dict[str, str] = {}  # each with the first image that it was made to

    def add(self, batch: Batch) -> int:
        """Returns how many images there are now."""
        _, height, width, channels = batch.pixels.shape
        dtype = torch.uint8 if batch.pixels.dtype == np.uint8 else torch.float32
        if self.spool is None:
            self.spool, self.first_name = Spool((channels, height, width), dtype), batch.name
        old = self.spool
        old_channels, old_height, old_width = old.item_shape
        require(
            (height, width) == (old_height, old_width),
            f"The images differ in size: {self.first_name} is {old_height}x{old_width} and {batch.name} is "
            f"{height}x{width}. Give the size that the model takes with --size.",
        )
        require(
            channels == old_channels or {channels, old_channels} == {1, 3},
            f"{self.first_name} has {old_channels} channel(s) and {batch.name} has {channels}. Give all the same.",
        )
        dtype = torch.promote_types(dtype, old.dtype)
        if channels > old_channels or dtype != old.dtype:
            self.spool = Spool((max(channels, old_channels), height, width), dtype)
            for row in torch.arange(len(old)).split(1):
                self._write(self.spool, Batch(old[row].permute(0, 2, 3, 1).numpy(), self.first_name))
        self._write(self.spool, batch)
        return len(self.spool)

    def _write(self, spool: Spool, batch: Batch) -> None:
        if batch.pixels.shape[3] < spool.item_shape[0]:
            batch = grey_to_rgb(batch)
        for change in batch.changes:
            self.changes.setdefault(change, batch.name)
        pixels = torch.from_numpy(batch.pixels.transpose(0, 3, 1, 2).copy())
        spool.extend(pixels if pixels.dtype == spool.dtype else pixels / 255)
