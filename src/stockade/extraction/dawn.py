"""A watermark in the answers, which a copy that is trained on them learns."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context, State, with_label
from stockade.core.keys import Key, as_bytes, in_8_bits
from stockade.extraction.watching import REJECTED, Evidence
from stockade.guards.lesson import Lesson


def marks(key: Key, images: Tensor, labels: Tensor, classes: int, rate: float) -> tuple[Tensor, Tensor]:
    """Which 8-bit NCHW images are marked, and for each the wrong label that replaces the model's own if it is."""
    marked, offsets = [], []
    for image in as_bytes(images):
        digest = key.sign("dawn", image)
        marked.append(int.from_bytes(digest[:16]) < rate * 2**128)
        offsets.append(1 + int.from_bytes(digest[16:]) % (classes - 1))
    return labels.new_tensor(marked, dtype=torch.bool), (labels + labels.new_tensor(offsets)) % classes


@dataclass(frozen=True, kw_only=True)
class Dawn:
    """Answers a keyed share of the queries wrongly, and keeps them as evidence against a copy that repeats them.

    A query is marked where the HMAC of its 8-bit pixels, as a fraction, is below `rate`. The rest of the HMAC picks
    one of the other classes, whose probability is swapped with the top one. `serve` keeps the first `kept` distinct
    marked queries of each client. Szyller et al. 2021.
    """

    rate: float = 0.005
    kept: int = 10_000

    keeps_label = False
    ignores_confidences = True

    def __post_init__(self) -> None:
        require(0 < self.rate <= 0.5, f"dawn: rate is a share above 0 and up to 0.5, not {self.rate}.")
        require_positive(self, "kept")

    def fit(self, lesson: Lesson) -> State:
        lesson.notes.append(
            f"It answers {self.rate:.2%} of queries wrongly. Its key is in the model folder: keep that private."
        )
        if lesson.classes == 2:
            lesson.notes.append("With two classes there is only one wrong label, so the key gives no p-value.")
        return State(key=Key.fresh().tensor)

    def respond(self, pixels: Tensor, answers: Tensor, context: Context) -> Tensor:
        marked, wrong = marks(Key.of(context.state.key), pixels, answers.argmax(1), answers.shape[1], self.rate)
        return torch.where(marked[:, None], with_label(answers, wrong), answers)

    def watch(self, state: State, classes: int) -> _Collector:
        return _Collector(self, Key.of(state.get_buffer("key")), classes)


@dataclass(frozen=True, eq=False)
class _Collector:
    dawn: Dawn
    key: Key
    classes: int

    def see(self, client: str, pixels: Tensor, labels: Tensor) -> Iterator[Evidence]:
        images = in_8_bits(pixels)
        marked = marks(self.key, images, labels, self.classes, self.dawn.rate)[0] & (labels != REJECTED)
        if marked.any():
            yield Evidence(images[marked], labels[marked], self.dawn.kept)
