"""Entangled watermarks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.attacks.climbing import climb
from stockade.attacks.losses import Loss
from stockade.attacks.pgd import fixed_steps
from stockade.core.borrowing import evaluating
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.features import capturing
from stockade.core.images import Images
from stockade.core.keys import Key
from stockade.core.problem import pick
from stockade.ownership.embedding import Carrying, Embedded, Keeping
from stockade.ownership.evidence import Evidence
from stockade.ownership.roles import Accused, Made, Owner, Secret, eight_bit
from stockade.ownership.triggers import stored_matches
from stockade.training.batch import Batch

_TEMPERATURE = 100.0


def soft_nearest_neighbours(distances: Tensor, groups: Tensor, temperature: Tensor | float) -> Tensor:
    """-mean ln(the chance that a point's soft nearest neighbour is of its own group). High where groups mingle."""
    own = torch.eye(len(groups), dtype=torch.bool, device=groups.device)
    closeness = (-distances / temperature).masked_fill(own, -torch.inf)
    alike = closeness.masked_fill(groups[:, None] != groups, -torch.inf)
    return (closeness.logsumexp(1) - alike.logsumexp(1)).mean()


def entanglement(
    model: nn.Module, layers: Sequence[str], triggers: Tensor, real: Tensor, sharpness: Tensor
) -> tuple[Tensor, Tensor]:
    """The logits of both, and the SNNL between them by cosine distance, summed over the layers."""
    with evaluating(model), capturing([model.get_submodule(name) for name in layers]) as hidden:
        logits = model(torch.cat([triggers, real]))
    groups = torch.arange(len(logits), device=logits.device) < len(triggers)
    with torch.autocast(logits.device.type, enabled=False):
        units = [F.normalize(one.flatten(1).float()) for one in hidden]
        losses = [
            soft_nearest_neighbours(1 - unit @ unit.T, groups, _TEMPERATURE / sharp)
            for unit, sharp in zip(units, sharpness, strict=True)
        ]
    return logits, torch.stack(losses).sum()


@dataclass(frozen=True, kw_only=True)
class Ewe(Embedded):
    """Triggers that share features with their target class, so that a model which learns the task learns them too.

    They are images of a source class with a 3 x 3 patch, refined for `rounds`. After every `ratio` ordinary batches,
    one also has triggers and target images, on which the loss is cross-entropy - `kappa` * SNNL over three hidden
    layers. The cross-entropy is a mean, so `kappa` is by default 32/512 for grey images and 1e5/128 for colour, and
    `ratio` 1 and 4. A p-value needs reference models. Jia, Choquette-Choo, Chandrasekaran and Papernot 2021.
    """

    triggers: int = 100
    kappa: float | None = None
    ratio: int | None = None
    rounds: int = 10
    rate: float = 0.003

    def __post_init__(self) -> None:
        require_positive(self, "triggers", "ratio", "steps", "rate")
        require_positive(self, "kappa", "rounds", or_zero=True)

    def make(self, owner: Owner, key: Key) -> Made:
        layers = [site.name for site in owner.hidden_layers[-3:]]
        require(layers, "ewe needs a network with hidden layers. Use auto-mark.")
        source = owner.carrier(key)
        others = (owner.carrier(key.child(f"target {n}")) for n in range(100))
        target = next((other for other in others if other != source), source)
        bases, real = (owner.sample(key, self.triggers, one) for one in (source, target))
        require(source != target and min(len(bases), len(real)) >= 2, "ewe needs several images of two classes.")

        triggers, grey = self._refined(owner, layers, bases, real, target), bases.shape[0] == 1
        kappa = (32 / 512 if grey else 1e5 / 128) if self.kappa is None else self.kappa
        labels, ratio = torch.full((len(triggers),), target), self.ratio or (1 if grey else 4)
        objective = _Entangling(owner, triggers, labels, 16, real, layers, kappa, ratio, count())
        model = self.taught(objective, lambda model: objective.is_learned(model, 0.9))
        layout = {"layers": layers, "target": target}
        return Made(model=model, tensors={"images": triggers, "labels": labels}, layout=layout)

    def verify(self, suspect: Accused, secret: Secret) -> Evidence:
        return stored_matches(suspect, secret)

    def _refined(self, owner: Owner, layers: list[str], bases: Images, real: Images, target: int) -> Tensor:
        points, company, view = bases.pixels(owner.device), real.pixels(owner.device), owner.view(owner.model)
        sharpness = points.new_ones(len(layers))

        def mingling(pixels: Tensor) -> Tensor:
            return entanglement(owner.model, layers, pixels, company, sharpness)[1].expand(len(pixels), 1)

        together, itself = Classifier(mingling, len(points)), Loss(lambda values: values[:, 0], ())
        side = min(3, *bases.shape[1:])
        pull = F.avg_pool2d(together.slope(points, itself).gradient.mean((0, 1))[None], side, 1)[0]
        top, left = divmod(int(pull.argmax()), pull.shape[1])
        points[..., top : top + side, left : left + side] = 1

        away = Loss(lambda logits, target: -pick(logits, target), (torch.full_like(points[:, 0, 0, 0], target).long(),))
        for _ in range(self.rounds):
            for _ in range(50):
                if (view(points).argmax(1) == target).float().mean() <= 0.1:
                    break
                points = climb(view, points, away, fixed_steps(0.01), 1)
            points = climb(together, points, itself, fixed_steps(0.01), 1)
        return eight_bit(points)


@dataclass(frozen=True, eq=False)
class _Entangling(Carrying):
    real: Images  # of the target class
    layers: list[str]
    kappa: float
    ratio: int
    batches: count[int]

    def score(self, model: nn.Module, batch: Batch, crafted: tuple[Tensor, Tensor]) -> Tensor:
        return Keeping.score(self, model, batch, crafted)

    def mark_loss(self, model: nn.Module, batch: Batch) -> Tensor | float:
        if next(self.batches) % self.ratio:
            return 0.0
        triggers, labels = self.drawn()
        real = self.real[torch.randperm(len(self.real))[: len(labels)]].pixels(labels.device)
        sharpness = batch.memory.get("sharpness", triggers.new_ones(len(self.layers))).clone().requires_grad_()
        logits, mingled = entanglement(model, self.layers, triggers, real, sharpness)
        (slope,) = torch.autograd.grad(mingled, sharpness, retain_graph=True)
        batch.memory["sharpness"] = (sharpness.detach() - 0.1 * slope).clamp_min(1e-3)
        return F.cross_entropy(logits, labels[:1].expand(len(logits))) - self.kappa * mingled
