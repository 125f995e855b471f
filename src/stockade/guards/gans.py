"""Purifiers that are trained against a critic, which is then dropped."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.classifier import with_gradient_of
from stockade.core.errors import require_positive
from stockade.core.guarded import Context, State
from stockade.core.model import Model
from stockade.core.problem import Problem
from stockade.core.threats import per_image
from stockade.guards.denoisers import attacked_at_random
from stockade.guards.lesson import Lesson
from stockade.guards.networks import Autoencoder, convolutions
from stockade.training.batch import Batch
from stockade.training.learner import Learner
from stockade.training.objectives.one_step import Standard

_LATENTS = 128
Losses = Callable[[Any, Any, Batch], tuple[Tensor, Callable[[], Tensor] | None]]


@dataclass(frozen=True, kw_only=True)
class _Duel(Standard):
    """The critic steps, then the generator, each on its own loss alone. The model is the pair of them."""

    losses: Losses
    replays: ClassVar = 2

    def step(self, learner: Learner, batch: Batch) -> Tensor:
        generator, critic = learner.model.children()
        for group in learner.optimiser.param_groups:
            group["betas"] = 0.5, 0.9  # momentum makes the two chase each other
        loss, reply = self.losses(generator, critic, batch)
        loss.backward(inputs=list(critic.parameters()))
        learner.update()
        if reply is not None:
            reply().backward(inputs=list(generator.parameters()))
        learner.update()
        return loss.detach()


def _trained(generator: nn.Module, losses: Losses, lesson: Lesson, epochs: int) -> nn.Module:
    channels, height, width = lesson.raw.shape
    cells = math.ceil(height / 8) * math.ceil(width / 8)
    layers = convolutions((channels, 16, 32, 64), lambda: nn.LeakyReLU(0.2), stride=2), nn.LeakyReLU(0.2), nn.Flatten()
    pair = nn.ModuleList([generator, nn.Sequential(*layers, nn.Linear(64 * cells, 1))])
    lesson.train(pair, _Duel(losses=losses), 2 * epochs, prepared={"lesson": lesson}, rate=2e-3)
    return generator


@dataclass(frozen=True, kw_only=True)
class ApeGan:
    """An encoder-decoder learns to turn FGSM examples back into clean images that a critic takes for real.

    Its loss is fidelity * MSE(G(x'), x) - realism * log D(G(x')). The authors' realism is 0.02. Shen et al. 2017.
    """

    epochs: int | None = None
    fidelity: float = 0.9
    realism: float = 0.0002

    def __post_init__(self) -> None:
        require_positive(self, "epochs", "fidelity")
        require_positive(self, "realism", or_zero=True)

    def network(self, layout: dict[str, Any], model: Model) -> nn.Module:
        return Autoencoder(layout["channels"], (32, 64), stride=2)

    def losses(self, generator: Any, critic: Any, batch: Batch) -> tuple[Tensor, Callable[[], Tensor]]:
        cleaned = generator(attacked_at_random(batch.prepared["lesson"].fast, batch, steps=1))

        def reply() -> Tensor:
            return self.fidelity * F.mse_loss(cleaned, batch.clean) + self.realism * F.softplus(-critic(cleaned)).mean()

        return (F.softplus(-critic(batch.clean)) + F.softplus(critic(cleaned.detach()))).mean(), reply

    def fit(self, lesson: Lesson) -> State:
        layout = {"channels": lesson.raw.shape[0]}
        return State(
            layout,
            _trained(self.network(layout, lesson.model), self.losses, lesson, self.epochs or lesson.epochs_for(1200)),
        )

    def purify(self, pixels: Tensor, context: Context) -> Tensor:
        return context.state.net(pixels)


class _Generator(nn.Module):
    def __init__(self, channels: int, height: int, width: int) -> None:
        super().__init__()
        self.size, grid = (height, width), (32, math.ceil(height / 4), math.ceil(width / 4))
        self.layers = nn.Sequential(
            *(nn.Linear(_LATENTS, math.prod(grid)), nn.ReLU(), nn.Unflatten(1, grid)),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 16 * channels, 3, padding=1)),
            *(nn.PixelShuffle(4), nn.Sigmoid()),
        )

    def forward(self, latents: Tensor) -> Tensor:
        return self.layers(latents)[..., : self.size[0], : self.size[1]]


@dataclass(frozen=True, kw_only=True)
class DefenseGan:
    """Replace the image by the nearest that a Wasserstein GAN can make. It works on simple images only, like digits.

    From each of `restarts` random latents it takes `steps` of descent, with momentum 0.7 and a rate cut tenfold for
    the last fifth. Samangouei, Kabkab and Chellappa 2018.
    """

    epochs: int | None = None
    steps: int = 200
    restarts: int = 10
    rate: float = 10.0
    slow: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(self, "epochs", "steps", "restarts", "rate")

    def network(self, layout: dict[str, Any], model: Model) -> nn.Module:
        return _Generator(*layout["shape"])

    def losses(self, generator: Any, critic: Any, batch: Batch) -> tuple[Tensor, Callable[[], Tensor] | None]:
        """With the gradient penalty of Gulrajani et al. 2017. The critic takes two steps for the generator's one."""
        made = generator(batch.noise.normal(_LATENTS))
        between = batch.clean.lerp(made.detach(), per_image(batch.noise.uniform(), made)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        turn = batch.memory["turn"] = batch.memory.get("turn", torch.tensor(0)) + 1
        loss = (critic(made.detach()) - critic(batch.clean)).mean() + 10 * penalty
        return loss, None if turn % 2 else lambda: -critic(made).mean()

    def fit(self, lesson: Lesson) -> State:
        layout = {"shape": list(lesson.raw.shape)}
        return State(
            layout,
            _trained(self.network(layout, lesson.model), self.losses, lesson, self.epochs or lesson.epochs_for(6000)),
        )

    def purify(self, pixels: Tensor, context: Context) -> Tensor:
        restarts = 1 if context.searching else self.restarts
        with torch.no_grad():
            made = context.state.net(self.nearest(pixels.detach(), context, restarts))
        return with_gradient_of(made, pixels)

    def nearest(self, pixels: Tensor, context: Context, restarts: int) -> Tensor:
        """The best latent found for each image."""
        with torch.inference_mode(False), torch.enable_grad():
            aims = pixels.repeat_interleave(restarts, 0).clone()
            latents = (context.normal(len(aims), _LATENTS) / _LATENTS**0.5).requires_grad_()
            optimiser = torch.optim.SGD([latents], self.rate, momentum=0.7)
            for step in range(self.steps + 1):
                errors = (context.state.net(latents) - aims).square().flatten(1).mean(1)
                if step < self.steps:
                    optimiser.param_groups[0]["lr"] = self.rate / (10 if step >= 0.8 * self.steps else 1)
                    (latents.grad,) = torch.autograd.grad(errors.sum(), latents)
                    optimiser.step()
        best = errors.view(-1, restarts).argmin(1)
        return latents.detach().view(-1, restarts, _LATENTS)[torch.arange(len(best)), best]

    def propose(self, problem: Problem, context: Context) -> Tensor:
        """Reparameterisation: a wrong answer among the generator's own images, then the nearest allowed point."""
        latents = self.nearest(problem.clean, context, 2).requires_grad_()
        optimiser = torch.optim.Adam([latents], 0.03)
        for _ in range(100):
            made = context.state.net(latents)
            outside = (made - problem.project(made.detach())).square().flatten(1).sum(1)
            loss = outside + 0.3 * (5 - problem.margin(context.model.forward(made))).relu()
            (latents.grad,) = torch.autograd.grad(loss.sum(), latents)
            optimiser.step()
        aims = made.detach()
        # Overshooting pulls the guard's own search further that way.
        return problem.project(problem.clean.lerp(aims, 1.5))
