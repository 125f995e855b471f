"""What happened to each image under attack."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from stockade.core.images import Images
from stockade.core.judge import Answers
from stockade.core.ranks import Ranks
from stockade.core.spool import Spool
from stockade.core.threats import Threat

_PER_IMAGE = (
    "examined",
    "correct",
    "broken",
    "broken_in_8_bits",
    "predictions",
    "distances",
    "clean_accuracy",
    "accuracy",
)


class Tally:
    """A few numbers for each image in memory, and the adversarial examples on disk.

    `broken` has a row for each threat. All else about the attack describes the first, which is the largest.
    """

    def __init__(self, images: Images, threats: Sequence[Threat]) -> None:
        assert images.labels is not None
        count = len(images)
        self.images, self.labels, self.threats = images, images.labels, tuple(threats)
        self.finished = True
        self.examined = torch.zeros(count, dtype=torch.bool)  # all, unless time ran out
        self.correct = torch.zeros(count, dtype=torch.bool)
        self.broken = torch.zeros(len(threats), count, dtype=torch.bool)
        self.broken_in_8_bits = torch.zeros(count, dtype=torch.bool)
        self.predictions = torch.zeros(count, dtype=torch.long)  # for the adversarial example, where there is one
        self.distances = torch.full((count,), math.inf)
        self.clean_accuracy, self.accuracy = torch.zeros(count), torch.zeros(count)  # over a random model's draws
        self._examples = Spool(images.shape, torch.float32)
        self._slots = torch.full((count,), -1)

    def note_clean(self, positions: Tensor, answers: Answers) -> None:
        self.correct[positions], self.predictions[positions] = answers.correct.cpu(), answers.predictions.cpu()
        self.clean_accuracy[positions] = self.accuracy[positions] = answers.accuracy.cpu()

    def note_examples(
        self, positions: Tensor, points: Tensor, predictions: Tensor, distances: Tensor, in_8_bits: Tensor
    ) -> None:
        self._keep(positions, points)
        self.predictions[positions], self.distances[positions] = predictions.cpu(), distances.cpu()
        self.broken_in_8_bits[positions] = in_8_bits.cpu()

    def merge(self, ranks: Ranks) -> None:
        """Take in what the other ranks found, each on images of its own."""
        self.finished = all(ranks.gather(self.finished))
        mine, chunks = self.examined.nonzero().squeeze(1), self._chunked(self.broken_positions)
        for source in range(ranks.size if ranks.size > 1 else 0):
            positions, count = ranks.share((mine, len(chunks)), source)
            for name in _PER_IMAGE:
                getattr(self, name)[..., positions] = ranks.share(getattr(self, name)[..., positions], source)
            for number in range(count):
                own = (chunks[number], self.examples(chunks[number])) if source == ranks.rank else None
                if (chunk := ranks.share(own, source)) is not None and own is None:
                    self._keep(*chunk)

    def _keep(self, positions: Tensor, points: Tensor) -> None:
        self._slots[positions] = len(self._examples) + torch.arange(len(positions))
        self._examples.extend(points)

    def count(self, flags: Tensor) -> int:
        return int((flags & self.examined).sum())

    def robust(self, threat: int = 0) -> Tensor:
        return self.correct & ~self.broken[threat]

    @property
    def broken_positions(self) -> Tensor:
        return (self.broken[0] & self.examined).nonzero().squeeze(1)

    def shown_positions(self, count: int = 8) -> Tensor:
        """Broken images for a report, evenly spread over the data and not picked for effect."""
        positions = self.broken_positions
        return positions[torch.linspace(0, len(positions) - 1, min(count, len(positions))).long()]

    def examples(self, positions: Tensor) -> Tensor:
        """The adversarial examples of these broken images, as NCHW floats."""
        return self._examples[self._slots[positions]]

    def example_chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """All the positions and examples, in order, a few megabytes at a time."""
        return ((positions, self.examples(positions)) for positions in self._chunked(self.broken_positions))

    def _chunked(self, positions: Tensor) -> tuple[Tensor, ...]:
        return positions.split(max(1, 2**21 // math.prod(self.images.shape))) if len(positions) else ()
