"""Models of other libraries. Each library is imported only when one of its models is named.

The modules for torchvision, timm and transformers each have the same three functions:

- `describe(name)` gives the card of the published weights, without fetching them.
- `pretrained(name, card, new_classes)` gives the network with those weights. If they have no head, it gets a fresh
  one for `new_classes`, or else is refused.
- `restore(architecture, checkpoint)` gives the network with other weights, offline. It distrusts `architecture`.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from stockade.core.errors import InputError, first_line

OTHER_CROP = (
    "The model's own pipeline stretches or pads an image before it crops. Images were centre-cropped at their own "
    "aspect ratio instead, which may change the accuracy a little."
)


def crop_share(size: int, resized: int) -> float:
    """The `Framing.crop` that resizes the shorter side to exactly `resized` before cropping `size`."""
    share = size / resized
    return share if math.floor(size / share) == resized else math.nextafter(share, 0)


def unknown_name(library: str, name: str, known: Iterable[str]) -> InputError:
    close = get_close_matches(name, list(known), cutoff=0.5)
    fix = f"Did you mean {' or '.join(close)}?" if close else f"Check the name, or upgrade {library}."
    return InputError(f"{library} has no image classifier {name!r}. {fix}")


def no_head(name: str) -> InputError:
    return InputError(
        f"{name} has no trained classification head, so its predictions would be random. "
        "Name a fine-tuned model, or train this one first."
    )


@contextmanager
def blaming(message: str, fix: str) -> Iterator[None]:
    """Turn whatever another library raises into an InputError."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{message} ({first_line(error)}). {fix}") from error
