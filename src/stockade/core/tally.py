"""What happened to each image under attack."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from stockade.core.images import Images
from stockade.core.judge import Answers
from stockade.core.spool import Spool
from stockade.core.threats import Threat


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
        self._slots[positions] = len(self._examples) + torch.arange(len(positions))
        self._examples.extend(points)
        self.predictions[positions], self.distances[positions] = predictions.cpu(), distances.cpu()
        self.broken_in_8_bits[positions] = in_8_bits.cpu()

    def count(self, flags: Tensor) -> int:
        return int((flags & self.examined).sum())

    def robust(self, threat: int = 0) -> Tensor:
        return self.correct & ~self.broken[threat]

    @property
    def broken_positions(self) -> Tensor:
        return (self.broken[0] & self.examined).nonzero().squeeze(1)

    def examples(self, positions: Tensor) -> Tensor:
        """The adversarial examples of these broken images, as NCHW floats."""
        return self._examples[self._slots[positions]]

    def example_chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """All the positions and examples, in order, a few megabytes at a time."""
        for positions in self.broken_positions.split(max(1, 2**21 // math.prod(self.images.shape))):
            if len(positions):
                yield positions, self.examples(positions)
