"""The judge: the only source of verdicts. It asks the user's own float32 model, and trusts no attack."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stockade.core.classifier import Passes
from stockade.core.outputs import Forward, Readout
from stockade.core.problem import Problem

DRAWS = 20  # a random model is judged by the majority of this many fresh draws
REJECTED = -2  # in place of a class: neither right nor wrong


class Answers(NamedTuple):
    predictions: Tensor  # the commonest class
    correct: Tensor  # right on most draws
    accuracy: Tensor  # the share of draws that were right
    errors: Tensor  # the share that were wrong, and not rejected


@dataclass(frozen=True, eq=False)
class Judge:
    forward: Forward
    readout: Readout
    batch_size: int
    passes: Passes
    random: bool
    guarded: bool = False  # then `forward` gives the logits, and a column for each detector

    def answers(self, points: Tensor, labels: Tensor) -> Answers:
        draws = torch.stack([self.predict(points) for _ in range(DRAWS if self.random else 1)])
        accuracy = (draws == labels).float().mean(0)
        wrong = (draws != labels) & (draws != REJECTED)
        correct, errors = accuracy > 0.5, wrong.float().mean(0)
        # Where the label leads without a majority, name the commonest of the wrong answers.
        votes = (draws[:, None] == draws).sum(0).masked_fill(~wrong & (errors >= 0.5), 0)
        return Answers(draws.gather(0, votes.argmax(0, keepdim=True))[0], correct, accuracy, errors)

    def verdict(self, problem: Problem, points: Tensor) -> tuple[Tensor, Answers]:
        """Which points are within budget and range and get an accepted wrong answer, and the answers to all."""
        allowed = problem.threat.contains(problem.clean, points)
        answers = self.answers(torch.where(allowed.view(-1, 1, 1, 1), points, problem.clean), problem.labels)
        return allowed & (answers.errors >= 0.5), answers

    @torch.no_grad()
    def predict(self, points: Tensor) -> Tensor:
        self.passes.forward += len(points)
        batches = [batch for batch in points.split(self.batch_size) if len(batch)]
        predictions = [self._classes(self.forward(batch.clone()), len(batch)) for batch in batches]
        return torch.cat(predictions) if predictions else points.new_zeros(0, dtype=torch.long)

    def _classes(self, output: Tensor, count: int) -> Tensor:
        if not self.guarded:
            return self.readout.predictions(output, count)
        logits, excesses = output.tensor_split([self.readout.classes], 1)
        return self.readout.predictions(logits, count).masked_fill((excesses > 0).any(1), REJECTED)
