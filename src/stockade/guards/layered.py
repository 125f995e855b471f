"""Detectors that measure distances at several layers, and learn from attacked images how to weigh them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.classifier import with_gradient_of
from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context, State
from stockade.core.model import Model
from stockade.guards.distances import class_means, squared_distances
from stockade.guards.heads import Binary, fit_forest, fit_logistic, forest_score, labelled
from stockade.guards.lesson import MIXED, Examples, Lesson, attacks_named
from stockade.guards.networks import perceptron


@dataclass(frozen=True, kw_only=True)
class _Layered:
    """One measurement or more at each of several layers, and a head that learns from the attacks in `attack`."""

    layers: str | None = None
    attack: str = MIXED

    def __post_init__(self) -> None:
        attacks_named(self.attack)

    def measurements(self, pixels: Tensor, context: Context) -> Tensor:
        raise NotImplementedError

    def measured(self, lesson: Lesson, state: State) -> Examples:
        examples = lesson.examples(self.attack)
        clean, noisy, attacked = (lesson.measure(self.measurements, state, pixels) for pixels in examples[:3])
        return Examples(clean, noisy, attacked, examples.kinds)

    def with_heads(self, lesson: Lesson, state: State) -> State:
        """One for each attack, since deep and shallow examples lie on opposite sides of clean images."""
        clean, noisy, attacked, kinds = self.measured(lesson, state)
        heads = [
            fit_logistic(*labelled([clean[own].log(), noisy[own].log()], attacked[own].log()))
            for own in (kinds == kind for kind in kinds.unique())
        ]
        return state.add(heads=torch.stack(heads, 1))

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        heads = context.state.heads
        return (self.measurements(pixels, context).log() @ heads[:-1] + heads[-1]).amax(1)


@dataclass(frozen=True, kw_only=True)
class Lid(_Layered):
    """Local intrinsic dimensionality at each layer, from the `neighbours` nearest of some fixed clean `references`.

    -1 / mean(log(r_i / r_k)), then logistic regression. The probabilities count as a last layer. Ma et al. 2018.
    """

    neighbours: int = 20
    references: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        require(2 <= self.neighbours <= self.references <= 2000, "Keep 2 <= neighbours <= references <= 2000.")

    def fit(self, lesson: Lesson) -> State:
        return self.with_heads(lesson.without_first(self.references), self._references(lesson))

    def _references(self, lesson: Lesson) -> State:
        require(
            len(lesson.raw) >= self.references + 20,
            f"{self.references} references leave too few of the {len(lesson.raw)} images to learn from. Give more.",
        )
        state = State({"layers": [site.name for site in lesson.layers(self.layers)]})
        parts = lesson.pixels[: self.references].split(16)
        with torch.no_grad():
            read = [self._activations(part, Context(lesson.front.bare(part), state, lesson.device)) for part in parts]
        return state.add(**{f"layer{number}": torch.cat(rows) for number, rows in enumerate(zip(*read, strict=True))})

    def _activations(self, pixels: Tensor, context: Context) -> list[Tensor]:
        outputs = context.model.read(pixels, context.state.layout["layers"])
        # Large maps are pooled, or the references would fill the memory.
        small = [F.adaptive_avg_pool2d(one, 8) if one.ndim == 4 and one[0].numel() > 2**15 else one for one in outputs]
        return [*(one.flatten(1) for one in small), context.model(pixels).softmax(1)]

    def growth(self, pixels: Tensor, context: Context) -> Tensor:
        """N x layers x neighbours: -log(r_i / r_k)."""
        rates = []
        for number, rows in enumerate(self._activations(pixels, context)):
            references = getattr(context.state, f"layer{number}")
            if rows.shape[1] <= 1000:  # confident answers differ by less than float32 can square
                rows, references = rows.double(), references.double()
            nearest = squared_distances(rows, references).topk(self.neighbours, largest=False).values.log() / 2
            rates.append((nearest[:, -1:] - nearest).float())
        return torch.stack(rates, 1)

    def measurements(self, pixels: Tensor, context: Context) -> Tensor:
        return 1 / self.growth(pixels, context).mean(2).clamp_min(1e-4)


@dataclass(frozen=True, kw_only=True)
class MultiLid(Lid):
    """As lid, but each neighbour's -log(r_i / r_k) goes to a random forest, without averaging.

    A small network that learns the same task lends the forest its gradient. Lorenz, Keuper and Keuper 2022.
    """

    neighbours: int = 30
    trees: int = 300

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "trees")

    def network(self, layout: dict[str, Any], model: Model) -> nn.Module:
        return perceptron((len(layout["layers"]) + 1) * self.neighbours)

    def fit(self, lesson: Lesson) -> State:
        state = self._references(lesson)
        clean, noisy, attacked, _ = self.measured(lesson.without_first(self.references), state)
        data = labelled([clean, noisy], attacked)
        state.net = lesson.train(self.network(state.layout, lesson.model), Binary(), 10, data, weight_decay=1e-2)
        return state.add(**fit_forest(*data, self.trees, lesson.seed))

    def measurements(self, pixels: Tensor, context: Context) -> Tensor:
        return self.growth(pixels, context).flatten(1)

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        rows = self.measurements(pixels, context)
        return with_gradient_of(forest_score(rows.detach(), context.state), context.state.net(rows)[:, 0], 0.1)


@dataclass(frozen=True, kw_only=True)
class Mahalanobis(_Layered):
    """At each layer, the Mahalanobis distance of the pooled features to the nearest class, then logistic regression.

    The classes share one covariance. With `nudge`, the image first takes a step of that size towards the nearest
    class, for each layer. The probabilities count as a last layer. Lee et al. 2018.
    """

    nudge: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "nudge", or_zero=True)

    def fit(self, lesson: Lesson) -> State:
        sites = lesson.layers(self.layers)
        state = State({"layers": [site.name for site in sites]})
        widths = [rows.shape[1] for rows in self._pooled(lesson.pixels[:2], lesson.context(state))]
        for number, rows in enumerate(lesson.measure(self.features, state, lesson.pixels).split(widths, 1)):
            whitening, means = self.gaussians(rows, lesson.labels, lesson.classes)
            state.add(**{f"whitening{number}": whitening, f"means{number}": means})
        return self.with_heads(lesson, state)

    @staticmethod
    def gaussians(rows: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """W with W W' the covariance's pseudo-inverse, and the class means times W."""
        means, present = class_means(rows.double(), labels, classes)
        _, sizes, axes = torch.linalg.svd((rows - means[labels]) / len(rows) ** 0.5, full_matrices=False)
        kept = sizes > max(1e-4 * sizes[0].item(), 1e-12)
        whitening = axes[kept].T / sizes[kept]
        return whitening.float(), (means[present] @ whitening).float()

    def _pooled(self, pixels: Tensor, context: Context) -> list[Tensor]:
        outputs = context.model.read(pixels, context.state.layout["layers"])
        pooled = (one.mean((2, 3)) if one.ndim == 4 else one.mean(1) if one.ndim == 3 else one for one in outputs)
        return [*pooled, context.model(pixels).softmax(1)]

    def features(self, pixels: Tensor, context: Context) -> Tensor:
        return torch.cat(self._pooled(pixels, context), 1)

    def _distances(self, pixels: Tensor, context: Context) -> Tensor:
        table, nearest = dict(context.state.named_buffers()), []
        for number, rows in enumerate(self._pooled(pixels, context)):
            whitened = (rows @ table[f"whitening{number}"]).double()
            nearest.append(squared_distances(whitened, table[f"means{number}"].double()).amin(1).float())
        return torch.stack(nearest, 1)

    def measurements(self, pixels: Tensor, context: Context) -> Tensor:
        if not self.nudge:
            return self._distances(pixels, context)
        with torch.inference_mode(False), torch.enable_grad():
            start = pixels.detach().clone().requires_grad_()
            totals = self._distances(start, context).sum(0)
            steps = [torch.autograd.grad(total, start, retain_graph=True)[0].sign() for total in totals]
        nudged = [self._distances(pixels - self.nudge * step, context)[:, at] for at, step in enumerate(steps)]
        return torch.stack(nudged, 1)
