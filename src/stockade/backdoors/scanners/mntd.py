"""Meta neural analysis: a classifier of models, trained on small clean and backdoored ones."""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from stockade import zoo
from stockade.backdoors import finding
from stockade.backdoors.finding import FEWEST_REFERENCES, Finding
from stockade.backdoors.planting import Backdoor, Shape, poison
from stockade.backdoors.suspect import Suspect
from stockade.backdoors.trigger import Trigger
from stockade.core.errors import require, require_positive
from stockade.core.outputs import Forward
from stockade.core.progress import counter
from stockade.training.course import Course
from stockade.training.loop import fit
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class Jumbo(Backdoor):
    """The paper's random backdoor: a binary pattern of any size, place and opacity."""

    def trigger(self, shape: Shape, draws: Generator) -> Trigger:
        draw = random.Random(int(torch.randint(2**62, (), generator=draws)))
        side = draw.choice([side for side in (2, 3, 4, 5) if side < min(shape[1:])] + [max(shape[1:])])
        opacity = draw.uniform(0.05, 0.2) if side == max(shape[1:]) else draw.uniform(0.2, 0.6)
        top, left = (draw.randint(0, max(length - side, 0)) for length in shape[1:])
        mask = torch.zeros(1, *shape[1:])
        mask[:, top : top + side, left : left + side] = 1 if opacity > 0.5 else opacity
        return Trigger(mask=mask, pattern=torch.rand(shape, generator=draws).round())


class Meta(nn.Module):
    """It judges a model by its answers to queries, which it learns too."""

    def __init__(self, queries: int, shape: Shape, classes: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(0.001 * torch.randn(queries, *shape))
        self.judge = nn.Sequential(nn.Linear(queries * classes, 20), nn.ReLU(), nn.Linear(20, 1))

    def forward(self, model: Forward) -> Tensor:
        return self.judge(model(self.queries.clone()).flatten())[0]

    def learn(self, models: list[nn.Module], backdoored: list[bool], epochs: int) -> Meta:
        optimiser = torch.optim.Adam(self.parameters(), 1e-3)
        for number in torch.cat([torch.randperm(len(models)) for _ in range(epochs)]).tolist():
            score = self(models[number])
            F.binary_cross_entropy_with_logits(score, torch.full_like(score, backdoored[number])).backward()
            optimiser.step()
            optimiser.zero_grad()
        return self


@dataclass(frozen=True, kw_only=True)
class Mntd:
    """Trains small clean and backdoored models on the images, and learns to tell them apart by a few queries.

    Its p-value holds only for models that are like those shadows. The authors train 2,048 of each. Xu et al. 2021.
    """

    shadows: int = 64  # of each kind
    architecture: str = "small-cnn-8"
    images: int = 1000  # for each shadow
    shadow_epochs: int = 4
    queries: int = 10
    epochs: int = 10

    def __post_init__(self) -> None:
        require_positive(self, "shadows", "images", "shadow_epochs", "queries", "epochs")
        require(zoo.knows(self.architecture), f"mntd: the architecture is one of {', '.join(zoo.NAMES)}.")

    def shadow(self, suspect: Suspect, backdoored: bool) -> nn.Module:
        assert suspect.images is not None
        suspect.fast.deadline.check()
        images, seed = suspect.images[torch.randperm(len(suspect.images))[: self.images]], int(torch.randint(2**62, ()))
        if backdoored:
            assert images.labels is not None
            target = int(torch.randint(suspect.classes, ()))
            rate = min(0.05 + 0.45 * torch.rand(()).item(), (images.labels != target).float().mean().item())
            jumbo = Jumbo(target=target, rate=max(rate, 1 / len(images)))
            images = poison(jumbo, images, suspect.classes, seed, suspect.device, lambda: suspect.fast).images
        channels, height, width = suspect.shape
        model = zoo.build(self.architecture, channels=channels, size=(height, width), classes=suspect.classes)
        recipe = Recipe(epochs=self.shadow_epochs, batch_size=64, optimiser="adam", rate=3e-3, drops=(), augment=False)
        course = Course(
            images=images,
            classes=suspect.classes,
            objective=Standard(),
            recipe=recipe,
            device=suspect.device,
            seed=seed,
        )
        fit(model.to(suspect.device), course, None)
        return model.requires_grad_(False)

    def prepare(self, suspect: Suspect) -> tuple[Meta, list[float]]:
        """The meta-classifier, and its scores for clean shadows that it never saw."""
        kinds, models = [False, True] * self.shadows + [False] * FEWEST_REFERENCES, []
        with counter("Training shadow models", len(kinds)) as tick:
            for backdoored in kinds:
                models.append(self.shadow(suspect, backdoored))
                tick(1)
        meta = Meta(self.queries, suspect.shape, suspect.classes).to(suspect.device)
        meta.learn(models[:-FEWEST_REFERENCES], kinds, self.epochs).requires_grad_(False)
        return meta, [meta(model).item() for model in models[-FEWEST_REFERENCES:]]

    def scan(self, suspect: Suspect) -> Finding:
        if self not in suspect.shared:
            suspect.shared[self] = self.prepare(suspect)
        meta, clean = suspect.shared[self]
        score = meta(suspect.subject.tuned).item()
        higher = sum(one >= score for one in clean)
        return Finding(
            verdict="inconclusive" if math.isnan(score) else "clean" if higher else "backdoored",
            reason=f"{higher} of {len(clean)} clean shadow models score as high as this one, or higher.",
            statistic=score,
            p_value=(1 + higher) / (len(clean) + 1),
            false_alarms=finding.LEVEL,
            basis="small shadow models. Any other difference from them shifts the score, so give --references",
            not_searched=["any trigger as such: the model was only queried"],
            details={"score": score, "clean_shadow_scores": clean},
        )
