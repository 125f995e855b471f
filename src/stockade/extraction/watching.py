"""What a guard with the verb `watch` gives the server: a memory of its clients, which tells what it finds."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

REJECTED = -1  # the label of an image that a detector refused


class Alarm(NamedTuple):
    clients: tuple[str, ...]
    message: str
    figures: dict[str, Any]  # JSON


class Evidence(NamedTuple):
    """Marked queries. They are on disk before their answers leave."""

    images: Tensor  # uint8 NCHW
    labels: Tensor  # the wrong ones that were answered
    most: int  # how many are kept for one client


class Watcher(Protocol):
    """What `watch(state, classes)` returns."""

    def see(self, client: str, pixels: Tensor, labels: Tensor) -> Iterable[Alarm | Evidence]:
        """One request, on the CPU: the images as they were sent, and the labels that are about to be answered."""
