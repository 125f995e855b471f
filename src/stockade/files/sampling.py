"""Which images of an input are read."""

import heapq
import itertools
import random
from collections.abc import Iterable, Iterator
from numbers import Integral

import torch
from torch import Tensor

from stockade.core.errors import require


class Sample:
    """All images, the `first` few, or `limit` seeded ones.

    Each index draws a lot and the lowest lots win. So one seed picks the same images from every format, also from a
    stream of unknown length, and a larger sample contains a smaller one.
    """

    def __init__(self, limit: int | None, first: int | None, seed: int) -> None:
        require(limit is None or first is None, "Give --limit (a seeded sample) or --first (the first N), not both.")
        for name, value in (("limit", limit), ("first", first)):
            valid = value is None or (isinstance(value, Integral) and int(value) > 0)
            require(valid, f"--{name} must be a whole number above 0, not {value}.")
        self.limit, self.first, self.seed = limit, first, int(seed)

    @property
    def is_everything(self) -> bool:
        return self.limit is None and self.first is None

    def of(self, count: int) -> Tensor:
        """The chosen indices, in order."""
        if self.limit is None:
            return torch.arange(min(count, self.first or count))
        draw = random.Random(self.seed).random
        return torch.tensor(sorted(heapq.nsmallest(self.limit, range(count), key=lambda _: draw())), dtype=torch.int64)

    def candidates[Item](self, stream: Iterable[Item]) -> Iterator[tuple[int, Item]]:
        """The items that are in the sample when they arrive, with their indices. Later ones may displace them."""
        draw = random.Random(self.seed).random
        leading: list[float] = []  # negated, so that the top of the heap is the worst lot
        for index, item in enumerate(itertools.islice(stream, self.first)):
            if self.limit is not None:
                lot = -draw()
                if len(leading) < self.limit:
                    heapq.heappush(leading, lot)
                elif heapq.heappushpop(leading, lot) == lot:
                    continue
            yield index, item
