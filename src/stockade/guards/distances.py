"""Detectors that ask how far an image lies from clean ones, inside the model or in pixels."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.classifier import with_gradient_of
from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context, State
from stockade.core.model import Model
from stockade.guards.heads import Binary, fit_forest, fit_logistic, forest_score, labelled
from stockade.guards.lesson import Examples, Lesson, attacks_named
from stockade.guards.networks import perceptron

MIXED = "fgsm+pgd+boundary-bisection"


def squared_distances(rows: Tensor, others: Tensor) -> Tensor:
    squares = rows.square().sum(1, keepdim=True) + others.square().sum(1)
    return torch.addmm(squares, rows, others.T, alpha=-2).clamp_min(1e-24)


def class_means(rows: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The means, and which classes have one."""
    counts = labels.bincount(minlength=classes)
    return rows.new_zeros(classes, rows.shape[1]).index_add_(0, labels, rows) / counts.clamp_min(1)[:, None], counts > 0


def _require_every_class(lesson: Lesson, name: str, labels: Tensor, least: int) -> None:
    counts = labels.bincount(minlength=lesson.classes)
    require(
        counts.min() >= least,
        f"{name} needs {least} or more images of every class, and has {int(counts.min())} of "
        f"{lesson.raw.class_name(int(counts.argmin()))}. Give more images.",
    )


@dataclass(frozen=True, kw_only=True)
class Kde:
    """How unlikely the last hidden layer is, among clean images of the predicted class.

    -log mean exp(-|f - u|^2 / sigma^2), over up to 1,000 images u of that class. By default sigma is the one with the
    best leave-one-out likelihood. Feinman et al. 2017.
    """

    sigma: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, "sigma")

    def fit(self, lesson: Lesson) -> State:
        _require_every_class(lesson, "kde", lesson.labels, 2)
        layout = {"head": lesson.head()}
        hidden = lesson.measure(self.features, State(layout), lesson.pixels)
        groups = [hidden[lesson.labels == label][:1000] for label in range(lesson.classes)]
        gaps = [squared_distances(group, group).fill_diagonal_(torch.inf) for group in groups]
        typical = torch.cat([gap.amin(1) for gap in gaps]).mean().sqrt().item()

        def likelihood(sigma: float) -> float:
            fits = torch.cat([(-gap / sigma**2).logsumexp(1) for gap in gaps]).mean()
            return float(fits - hidden.shape[1] * torch.tensor(sigma).log())

        sigma = self.sigma or max((typical * 2 ** (power / 2) for power in range(-12, 5)), key=likelihood)
        owners = torch.cat([lesson.labels.new_full((len(group),), label) for label, group in enumerate(groups)])
        return State(layout, references=torch.cat(groups), owners=owners, sigma=torch.tensor(sigma))

    def features(self, pixels: Tensor, context: Context) -> Tensor:
        return context.model.read(pixels, head=context.state.layout["head"])[0]

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        state, hidden = context.state, self.features(pixels, context)
        alike = state.owners == context.model(pixels).argmax(1, keepdim=True)
        kernels = (-squared_distances(hidden, state.references) / state.sigma**2).masked_fill(~alike, -torch.inf)
        return alike.sum(1).log() - kernels.logsumexp(1)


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


@dataclass(frozen=True, kw_only=True)
class OpenMax:
    """The probability of an unknown class, from how far the logits lie from their class's usual ones.

    A Weibull law is fitted to the `tail` largest distances of each class, and revises the `top` highest logits. It is
    made for unknown objects, and weak on attacks. Bendale and Boult 2016.
    """

    tail: int = 20
    top: int = 10

    def __post_init__(self) -> None:
        require_positive(self, "top")
        require(self.tail >= 3, f"openmax: tail must be at least 3, not {self.tail}.")

    def fit(self, lesson: Lesson) -> State:
        from scipy.stats import weibull_min

        logits = lesson.subject.tuned(lesson.pixels)
        right = logits.argmax(1) == lesson.labels
        logits, labels = logits[right], lesson.labels[right]
        _require_every_class(lesson, "openmax", labels, 3)
        means, laws = class_means(logits, labels, lesson.classes)[0], []
        for label in range(lesson.classes):
            tail = self._distances(logits[labels == label], means[label, None])[:, 0].sort().values[-self.tail :]
            shape, _, scale = weibull_min.fit((tail - tail[0] + 1).double().cpu().numpy(), floc=0)
            laws.append([1 - tail[0].item(), shape, scale])
        return State(means=means, laws=torch.tensor(laws, dtype=torch.float32))

    def _distances(self, logits: Tensor, means: Tensor) -> Tensor:
        return squared_distances(logits, means).sqrt() / 200 + 1 - F.normalize(logits) @ F.normalize(means).T

    def revised(self, logits: Tensor, outlying: Tensor) -> Tensor:
        """The logits with the unknown class last. `outlying` is each class's Weibull probability."""
        top = min(self.top, logits.shape[1])
        ranks = logits.argsort(dim=1, descending=True).argsort(1)
        taken = logits * outlying * (top - ranks).clamp_min(0) / top
        return torch.cat([logits - taken, taken.sum(1, keepdim=True)], 1)

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        """As log-odds, which rank alike and never round to 0 or 1."""
        logits, (shift, shape, scale) = context.model(pixels), context.state.laws.T
        ratios = (self._distances(logits, context.state.means) + shift).clamp_min(1e-6) / scale
        revised = self.revised(logits, -torch.expm1(-(shape * ratios.log()).clamp_max(5).exp()))
        return revised[:, -1] - revised[:, :-1].logsumexp(1)


@dataclass(frozen=True, kw_only=True)
class Mmd:
    """Test whether a whole set of images comes from the clean source: `model.p_values(images)`. It rejects no image.

    The maximum mean discrepancy to `references` clean images, with a Gaussian kernel as wide as the median distance,
    against that of `shuffles` random splits of both sets together. Grosse et al. 2017; Gretton et al. 2012.
    """

    references: int = 200
    shuffles: int = 1000

    def __post_init__(self) -> None:
        require(
            2 <= self.references <= 2000 and 1 <= self.shuffles <= 10**5, "mmd: references or shuffles is too large."
        )

    def fit(self, lesson: Lesson) -> State:
        return State(references=lesson.pixels[: self.references].flatten(1).clone())

    def p_value(self, pixels: Tensor, context: Context) -> Tensor:
        require(2 <= len(pixels) <= 5000, f"mmd tests a set of 2 to 5,000 images, not {len(pixels):,}.")
        pooled = torch.cat([pixels.flatten(1), context.state.references])
        squares = squared_distances(pooled - 0.5, pooled - 0.5).fill_diagonal_(torch.nan)
        kernel = (-squares / (2 * squares.nanmedian())).exp().nan_to_num(0.0)
        places = torch.cat([torch.arange(len(pooled))[None].to(pooled), context.uniform(self.shuffles, len(pooled))])
        values = self.discrepancies(kernel.double(), (places.argsort(1) < len(pixels)).double())
        return (values >= values[0] - 1e-12).double().mean()

    @staticmethod
    def discrepancies(kernel: Tensor, inside: Tensor) -> Tensor:
        """For each row of `inside`, which marks one of the two sets. The kernel's diagonal must be 0."""
        outside, size = 1 - inside, inside[0].sum()
        near, others = inside @ kernel, len(kernel) - size
        within = (near * inside).sum(1) / (size * (size - 1))
        within_others = ((kernel.sum(0) - near) * outside).sum(1) / (others * (others - 1))
        return within + within_others - 2 * (near * outside).sum(1) / (size * others)
