"""The judge: the only source of verdicts. It asks the user's own float32 model, and trusts no attack."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stockade.core.classifier import Passes
from stockade.core.outputs import Forward, Readout
from stockade.core.problem import Problem

DRAWS = 20  # a random model is judged by the majority of this many fresh draws


class Answers(NamedTuple):
    predictions: Tensor  # the commonest class
    correct: Tensor  # right on most draws
    accuracy: Tensor  # the share of draws that were right


@dataclass(frozen=True, eq=False)
class Judge:
    forward: Forward
    readout: Readout
    batch_size: int
    passes: Passes
    random: bool

    def answers(self, points: Tensor, labels: Tensor) -> Answers:
        draws = torch.stack([self._predict(points) for _ in range(DRAWS if self.random else 1)])
        accuracy = (draws == labels).float().mean(0)
        correct = accuracy > 0.5
        # Where the label leads without a majority, name the commonest of the wrong answers.
        votes = (draws[:, None] == draws).sum(0).masked_fill((draws == labels) != correct, 0)
        return Answers(draws.gather(0, votes.argmax(0, keepdim=True))[0], correct, accuracy)

    def verdict(self, problem: Problem, points: Tensor) -> tuple[Tensor, Answers]:
        """Which points are within budget and range and get a wrong answer, and the model's answers to them."""
        allowed = problem.threat.contains(problem.clean, points)
        answers = self.answers(torch.where(allowed.view(-1, 1, 1, 1), points, problem.clean), problem.labels)
        return allowed & ~answers.correct, answers

    @torch.no_grad()
    def _predict(self, points: Tensor) -> Tensor:
        self.passes.forward += len(points)
        batches = [batch for batch in points.split(self.batch_size) if len(batch)]
        predictions = [self.readout.predictions(self.forward(batch.clone()), len(batch)) for batch in batches]
        return torch.cat(predictions) if predictions else points.new_zeros(0, dtype=torch.long)
