"""What the reader of each data format hands over, and the conventions that they share."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from stockade.core.errors import require

Array = NDArray[Any]

MAX_TABLE_BYTES = 2**30  # of anything that is read whole: a CSV, or an array of labels
MAX_ARCHIVE_BYTES = 2**36  # of an .npz or Parquet file, unpacked
MAX_IMAGES = 20_000_000  # each has a label and an index in memory

SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
# Names of columns and keys, as `plain` writes them. The first of each is the one to suggest.
IMAGE_COLUMNS = ("image", "images", "img", "pixelvalues", "x")
LABEL_COLUMNS = (
    *("label", "labels", "labelid", "labelname", "truelabel", "finelabel", "target", "y"),
    *("class", "classid", "classname", "category"),
)


class Batch(NamedTuple):
    """Consecutive images of one shape."""

    pixels: Array  # NHWC; uint8, or float32 in [0, 1]
    name: str  # of the first, for messages
    changes: tuple[str, ...] = ()  # what was done to them, as sentences without a full stop


Job = Callable[[], Batch]  # may run in any thread


class Labels(NamedTuple):
    """Labels as the input gives them."""

    values: Array  # one for each image: int64, or text
    names: tuple[str, ...] | None = None  # the input's own list of classes, which integer values index
    place: Callable[[int], str] = "image {}".format  # where a value stands, for messages


class Source(NamedTuple):
    """An input that is listed but not yet decoded."""

    total: int
    jobs: Callable[[list[int]], Iterator[Job]]  # decode the images at these ascending indices, in order
    labels: Labels | None
    files: Sequence[str] | None = None
    notes: tuple[str, ...] = ()


def check_count(count: int, name: object) -> None:
    require(count <= MAX_IMAGES, f"{name} holds {count:,} images; the limit is {MAX_IMAGES:,}. Split it.")


def check_unpacked(size: int, name: object, limit: int = MAX_ARCHIVE_BYTES) -> None:
    require(size <= limit, f"{name} unpacks to {size / 2**30:.1f} GiB; the limit is {limit >> 30}. Split it.")


def plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def find_column(headings: Sequence[str], known: Sequence[str], where: object) -> str | None:
    """The heading that has one of the `known` names. Of several, only the first known name wins."""
    found = [heading for heading in headings if plain(heading) in known]
    found = [heading for heading in found if plain(heading) == known[0]] or found
    require(len(found) < 2, f"{where} has the columns {some(found)}. Name the one to use, and no other, {known[0]!r}.")
    return found[0] if found else None


def some(names: Sequence[str]) -> str:
    """The start of a list, for a message."""
    shown = ", ".join(repr(str(name)[:60]) for name in names[:4])
    return f"{shown} and {len(names) - 4} more" if len(names) > 4 else shown or "nothing"
