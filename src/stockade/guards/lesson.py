"""What a guard learns from: clean images, attacked ones, the model's layers, and the training loop."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stockade.attacks.against_detectors import BoundaryBisection
from stockade.attacks.pgd import Pgd
from stockade.core import catalogue
from stockade.core.classifier import Classifier
from stockade.core.errors import InputError, require
from stockade.core.features import Site, find_sites, last_linear
from stockade.core.guarded import Context, Pipeline, State
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.pooling import Tap
from stockade.core.problem import Attack, Problem, indices
from stockade.core.subject import Subject
from stockade.core.threats import Threat, per_image
from stockade.training.course import Course
from stockade.training.loop import fit
from stockade.training.recipe import Recipe
from stockade.training.roles import Objective
from stockade.training.speed import Speed

_MOST_ATTACKED, _BATCH = 1200, 32
MIXED = "fgsm+pgd+boundary-bisection"
# A detector should meet both the deepest and the shallowest examples, so these two differ from their defaults.
_ATTACKS: dict[str, Attack] = {
    "pgd": Pgd(steps=10, stop_early=False),
    "boundary-bisection": BoundaryBisection(steps=5, halvings=10, noise=0, restarts=1),
}


def attacks_named(names: str) -> list[Attack]:
    """Ids only: a model folder holds these names, and a folder never makes code run."""
    known = catalogue.ids("attack")
    require(
        set(names.split("+")) <= set(known), f"attack takes ids joined by +, from: {', '.join(known)}. Not {names!r}."
    )
    return [_ATTACKS.get(name) or catalogue.resolve(name, "attack", Attack) for name in names.split("+")]


class Examples(NamedTuple):
    """Images that the model gets right, each with a noisy twin and one that fools the model."""

    clean: Tensor
    noisy: Tensor
    attacked: Tensor
    kinds: Tensor  # which of the attacks made it


@dataclass(frozen=True, eq=False)
class Lesson:
    model: Model  # without guards, in eval mode
    subject: Subject  # its faster forms
    raw: Images
    front: Pipeline  # the guards that come before this one, on the tuned model
    threat: Threat
    seed: int
    device: torch.device
    extra: Images | None = None  # for a guard that `takes_extra_data`
    held_out: Images | None = None  # for one that `needs_held_out`; nothing else learns from them
    notes: list[str] = field(default_factory=list)  # for the report

    @property
    def classes(self) -> int:
        return self.subject.judge.readout.classes

    @property
    def fast(self) -> Classifier:
        return self.subject.tuned.rough

    @functools.cached_property
    def pixels(self) -> Tensor:
        """The clean images, as they reach this guard."""
        return self.each(self.front.purified, self.raw.pixels(self.device))

    @property
    def labels(self) -> Tensor:
        assert self.raw.labels is not None
        return self.raw.labels.to(self.device)

    @torch.no_grad()
    def each(self, work: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
        return torch.cat([work(part) for part in pixels.split(self.front.bare(pixels).batch_size)])

    def context(self, state: State) -> Context:
        return Context(self.front.bare(self.pixels), state, self.device)

    def without_first(self, count: int) -> Lesson:
        return replace(self, raw=self.raw[count:])

    def measure(self, verb: Callable[[Tensor, Context], Tensor], state: State, pixels: Tensor) -> Tensor:
        """A guard's own function of the images, in batches."""
        state = state.to(self.device).eval()
        return self.each(lambda part: verb(part, Context(self.front.bare(part), state, self.device)), pixels)

    def examples(self, attacks: str, in_8_bits: bool = False, most: int = _MOST_ATTACKED) -> Examples:
        """The attacks, joined by +, take turns. `in_8_bits` keeps a detector of pixels from learning the grid."""
        clean, labels, makers = self.raw[:most].pixels(self.device), self.labels[:most], attacks_named(attacks)
        problem, points = Problem.of(clean, labels, self.threat, seed=self.seed), clean.clone()
        for number, attack in enumerate(makers[: len(clean)]):
            for rows in torch.arange(number, len(clean), len(makers), device=self.device).split(256):
                points[rows] = attack.perturb(self.subject.tuned, problem[rows])
        spread = (points - clean).square().flatten(1).mean(1).sqrt()
        noisy = (clean + per_image(spread, clean) * torch.randn_like(clean)).clamp_(0, 1)
        if in_8_bits:
            points, noisy = ((part * 255).round() / 255 for part in (points, noisy))
        answers = [self.subject.tuned(part).argmax(1) == labels for part in (clean, points)]
        kept = answers[0] & ~answers[1]
        require(
            kept.sum() >= 8,
            f"Only {int(kept.sum())} images were right when clean and wrong under attack at {self.threat}, too few to "
            "learn from. Give more images or a larger --eps, and check the model's weights, --mean and --std.",
        )
        clean, noisy, points = (self.each(self.front.purified, part[kept]) for part in (clean, noisy, points))
        return Examples(clean, noisy, points, indices(kept) % len(makers))

    @functools.cached_property
    def sites(self) -> list[Site]:
        sites = find_sites(self.model, self.pixels[:2])
        return [site._replace(name=site.name[8:]) for site in sites if site.name.startswith("network.")]

    def layers(self, named: str | None, most: int = 10, quietly: bool = False) -> list[Site]:
        """The layers named with + between them, or else an even choice of the outputs of the network's blocks."""
        # The tuned copy folds a batch norm into the convolution before it, which then gives other values.
        sites = [site for site in self.sites if f"network.{site.name}" not in self.subject.folds]
        if named is not None:
            known = [site.name for site in sites]
            for name in named.split("+"):
                require(name in known, f"There is no layer {name!r} to read. Some are: {', '.join(known[-6:])}.")
            return [site for site in sites if site.name in named.split("+")]
        trunk = list({site.tensor: site for site in sites if site.on_trunk}.values())
        require(trunk, "No layer was found that all of the network passes through. Name some with layers=a+b.")
        chosen = [trunk[at] for at in torch.linspace(len(trunk) - 1, 0, most).round().long().unique().tolist()]
        if not quietly:
            self.notes.append(
                f"It reads the layers {', '.join(site.name for site in chosen)}; layers=a+b names others."
            )
        return chosen

    @functools.cached_property
    def tap(self) -> Tap:
        return Tap.find(self.model, self.pixels[:2])

    def head(self) -> str:
        """The last linear layer, whose input is the last hidden one."""
        if (head := last_linear(self.sites)) is None:
            raise InputError("This guard reads the input of the model's last linear layer, and none was found.")
        return head.name

    def epochs_for(self, steps: int) -> int:
        """Small networks need a number of steps, whatever the number of images."""
        return max(round(steps * _BATCH / len(self.raw)), 1)

    def train(
        self,
        net: nn.Module,
        objective: Objective,
        epochs: int,
        data: tuple[Tensor, Tensor] | None = None,
        prepared: dict[str, Any] | None = None,
        **changes: Any,
    ) -> nn.Module:
        """On the clean images, or on `data`; with Adam unless `changes` to the recipe say otherwise."""
        pixels, labels = data or (self.pixels, self.labels)
        recipe = Recipe(optimiser="adam", rate=3e-3, schedule="triangle", peak=0.1, weight_decay=0, augment=False)
        changes = {"epochs": epochs, "batch_size": _BATCH, "ramp": 0} | changes
        course = Course(
            images=Images.of(pixels if pixels.ndim == 4 else pixels[:, :, None, None], labels),
            classes=int(labels.max()) + 1,
            objective=objective,
            recipe=replace(recipe, **changes),
            device=self.device,
            seed=int(torch.randint(2**62, ())),
            threat=self.threat,
            speed=Speed(channels_last=True, reshape=any(isinstance(part, Model) for part in net.modules())),
            prepared=prepared or {},
        )
        fit(net.to(self.device).requires_grad_(), course, "Training the guard")
        return net.requires_grad_(False)
