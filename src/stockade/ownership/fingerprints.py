"""Fingerprints: inputs on which a model and its copies answer alike, and other models do not."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stockade.attacks.climbing import adam_steps, climb
from stockade.attacks.losses import Loss
from stockade.core.borrowing import afresh
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.keys import Key
from stockade.core.model import Model
from stockade.core.problem import pick, without
from stockade.core.threats import TINY
from stockade.ownership.evidence import Evidence
from stockade.ownership.removals import distilled, from_scratch
from stockade.ownership.roles import Accused, Made, Owner, Secret, eight_bit
from stockade.ownership.triggers import stored_matches
from stockade.training.objectives.one_step import Standard

_CHANGED = 1.0  # a cross-entropy at which the label has changed


def _stored(owner: Owner, points: Tensor, wanted: int, remedy: str) -> Made:
    """The 8-bit points, with the model's labels for them as rounded."""
    require(len(points), f"None of the fingerprint's points met its condition. {remedy}")
    owner.notes.extend([f"Only {len(points)} of the {wanted} points met the condition."] * (len(points) < wanted))
    labels = owner.view(owner.model)((points / 255).to(owner.device)).argmax(1).cpu()
    return Made(tensors={"images": points, "labels": labels})


def boundary_loss(logits: Tensor, first: Tensor, aim: Tensor, margin: float) -> Tensor:
    """It is 0 where `aim` leads `first` by the margin, and `first` leads all the rest."""
    own = pick(logits, first)
    return (own - pick(logits, aim) + margin).relu() + (without(without(logits, first), aim).amax(1) - own).relu()


@dataclass(frozen=True, kw_only=True)
class IpGuard:
    """Points just across the boundary between an image's class i and its least likely class j.

    Adam minimises ReLU(z_i - z_j + `margin`) + ReLU(max of the other logits - z_i), and points that do not reach 0 are
    dropped. The model is not changed. A p-value needs reference models. Cao, Jia and Gong 2021.
    """

    points: int = 100
    margin: float = 5.0
    steps: int = 1000
    rate: float = 0.001

    def __post_init__(self) -> None:
        require_positive(self, "points", "steps", "rate")
        require_positive(self, "margin", or_zero=True)

    def make(self, owner: Owner, key: Key) -> Made:
        view, start = owner.view(owner.model), owner.sample(key, self.points).pixels(owner.device)
        logits = view(start)
        loss = Loss(
            lambda z, first, aim: -boundary_loss(z, first, aim, self.margin), (logits.argmax(1), logits.argmin(1))
        )
        points = climb(view, start, loss, adam_steps(self.rate), self.steps, done=lambda walk, _: walk.loss == 0)
        arrived = loss(view(points)) >= -1e-4  # another batch rounds differently
        return _stored(owner, eight_bit(points[arrived]), self.points, "Raise steps= or rate=, or lower margin=.")

    def verify(self, suspect: Accused, secret: Secret) -> Evidence:
        return stored_matches(suspect, secret)


def conferrability(surrogates: Tensor, references: Tensor) -> Tensor:
    return surrogates * (1 - references)


@dataclass(frozen=True, kw_only=True)
class Conferrable:
    """Adversarial examples that pass to copies of the model, but not to independent models.

    It first trains as many surrogates on the model's answers as references on the true labels: `models` of each, for
    `epochs`. Within `eps` it raises S * (1 - Q) of their mean probabilities, and keeps points whose votes give at
    least `threshold`. Here that term has a `weight` and the reward for changing the label is capped, or the result is
    an ordinary adversarial example. The model is not changed. A p-value needs other reference models.
    Lukas, Zhang and Kerschbaum 2021.
    """

    points: int = 100
    eps: float | None = None  # 0.025, or 0.15 for grey images
    threshold: float = 0.75
    weight: float = 30.0
    models: int = 4
    epochs: int = 10
    steps: int = 300
    rate: float = 0.001

    def __post_init__(self) -> None:
        require_positive(self, "points", "eps", "weight", "models", "epochs", "steps", "rate")
        require(0 <= self.threshold <= 1, f"conferrable: threshold lies between 0 and 1, not {self.threshold}.")

    def make(self, owner: Owner, key: Key) -> Made:
        require(owner.labelled, "conferrable trains reference models on the true labels. Give labelled --data.")
        view, recipe = owner.view(owner.model), from_scratch(self.epochs)
        answers = torch.cat([view(chunk.pixels(owner.device)).softmax(1).cpu() for chunk in owner.images.chunks()])
        models: list[Model] = [owner.model]
        models += [distilled(owner, answers, "soft", recipe) for _ in range(self.models)]
        models += [owner.train(afresh(owner.copy()), Standard(), recipe) for _ in range(self.models)]
        everyone = Classifier(lambda x: torch.stack([one(x.clone()) for one in models], 1), owner.batch_size // 4 + 1)

        def gain(logits: Tensor, before: Tensor) -> Tensor:
            own = logits[:, 0].log_softmax(1)
            surrogates, references = (part.mean(1) for part in logits[:, 1:].softmax(2).chunk(2, 1))
            conferred = self.weight * conferrability(surrogates, references).log_softmax(1).amax(1)
            changed = -(before * own).sum(1).clamp_min(-_CHANGED)
            return conferred + changed + (own.exp() * surrogates.clamp_min(TINY).log()).sum(1)

        start = owner.sample(key, 4 * self.points).pixels(owner.device)
        before, eps = view(start).softmax(1), self.eps or (0.15 if start.shape[1] == 1 else 0.025)
        points = eight_bit(climb(everyone, start, Loss(gain, (before,)), adam_steps(self.rate), self.steps, eps))
        votes = everyone((points / 255).to(owner.device)).argmax(2)
        shares = (part.float().mean(1) for part in (votes[:, 1:] == votes[:, :1]).chunk(2, 1))
        good = (votes[:, 0] != before.argmax(1)) & (conferrability(*shares) >= self.threshold)
        return _stored(owner, points[good.cpu()][: self.points], self.points, "Raise eps=, or lower threshold=.")

    def verify(self, suspect: Accused, secret: Secret) -> Evidence:
        return stored_matches(suspect, secret)
