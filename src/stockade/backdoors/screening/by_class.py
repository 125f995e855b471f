"""Screeners that look for a second population among the last hidden features of each class."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
lazy from scipy.linalg import eigh

from stockade.backdoors.screening.pool import Pool, Screening, thresholded
from stockade.backdoors.suspect import answers
from stockade.core.errors import require, require_positive

_BLIND_SPOTS = ("poisons that the model has not learned", "poisons that are half of their class or more")


def principal_axes(centred: Tensor, count: int) -> Tensor:
    """As columns, the largest first. It decomposes the smaller of the two Gram matrices."""
    wide = len(centred) < centred.shape[1]
    gram = centred @ centred.T if wide else centred.T @ centred
    if len(gram) <= 256:  # sooner done than SciPy is imported
        vectors = torch.linalg.eigh(gram).eigenvectors[:, -count:].flip(1)
    else:
        top = max(len(gram) - count, 0), len(gram) - 1
        vectors = torch.from_numpy(eigh(gram.numpy(), subset_by_index=top)[1]).flip(1)
    return torch.nn.functional.normalize(centred.T @ vectors, dim=0) if wide else vectors


@dataclass(frozen=True, kw_only=True)
class Outliers:
    """Scores within each class, of which at most the top 1.5 `share` are flagged.

    The papers remove just that many from any data. Here they must pass the shared threshold too, unless `always`.
    """

    share: float = 0.1  # the most of a class that may be poisoned
    always: bool = False
    layer: str | None = None

    def __post_init__(self) -> None:
        require(0 < self.share < 0.5, f"share is the poisoned share of a class, below 0.5, not {self.share}.")

    def scores(self, features: Tensor, others: Tensor) -> tuple[Tensor, float]:
        """Of one class's `features`, then of `others` by the same rule. And how suspect the class is."""
        raise NotImplementedError

    def screen(self, pool: Pool) -> Screening:
        hidden, trusted = pool.suspect.hidden(self.layer, rough=True), pool.trusted
        features = pool.read(hidden, pool.images)
        known = pool.read(hidden, trusted) if trusted else features[:0]
        labels = trusted.labels if trusted and trusted.labels is not None else pool.labels[:0]
        scores, top, clean, suspicion = torch.zeros(len(features)), torch.zeros(len(features), dtype=torch.bool), [], {}
        for label, rows in pool.members.items():
            values, suspicion[label] = self.scores(features[rows], known[labels == label])
            values = values.float() / values[: len(rows)].median().clamp_min(1e-20)  # so that classes compare
            scores[rows] = values[: len(rows)]
            clean.append(values[len(rows) :])
            top[rows[scores[rows].topk(round(1.5 * self.share * len(rows))).indices]] = True
        if self.always:
            basis = "the method's own rule, which removes that share from any data. So it is no finding"
            found = Screening(scores=scores, flagged=top, false_positive_rate=1.5 * self.share, basis=basis)
        else:
            found = thresholded(pool, scores, torch.cat(clean) if trusted else None)
        details = {"likeliest_target": max(suspicion, key=suspicion.__getitem__), "class_suspicion": suspicion}
        return replace(found, flagged=found.flagged & top, details=details, not_searched=_BLIND_SPOTS)


@dataclass(frozen=True, kw_only=True)
class SpectralSignature(Outliers):
    """An image's squared distance from its class's mean, along the direction in which that class varies most.

    With always=true the top 1.5 `share` of every class go, as in the paper. Tran, Li and Madry 2018.
    """

    def scores(self, features: Tensor, others: Tensor) -> tuple[Tensor, float]:
        centred = torch.cat([features, others]) - features.mean(0)
        scores = (centred @ principal_axes(centred[: len(features)], 1))[:, 0].square()
        own = scores[: len(features)]
        return scores, (own.mean() / own.median().clamp_min(1e-20)).item()


def _whitened(points: Tensor, by: Tensor) -> Tensor:
    """`points`, in the coordinates where `by` has mean 0 and covariance I."""
    covariance = torch.atleast_2d(by.T.cov(correction=0))
    ridge = 1e-6 * covariance.diagonal().mean() + 1e-30
    root = torch.linalg.cholesky(covariance + ridge * torch.eye(len(covariance)))
    return torch.linalg.solve_triangular(root.T, points - by.mean(0), upper=True, left=False)


@dataclass(frozen=True, kw_only=True)
class Spectre(Outliers):
    """Whiten a class by a robust estimate of its clean part, then score by quantum entropy.

    It finds poisons that are not along the class's widest direction. Hayase, Kong, Somani and Oh 2021.
    """

    alpha: float = 4
    dimensions: int | None = None  # by default the best of 1, 4, 9, ..., 64

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "alpha", "dimensions")

    def scores(self, features: Tensor, others: Tensor) -> tuple[Tensor, float]:
        count, poisons = len(features), self.share * len(features)
        widest = min(self.dimensions or 64, max(count // 10, 1), features.shape[1])
        centred = torch.cat([features, others]) - features.mean(0)
        points = (centred @ principal_axes(centred[:count], widest)).double()
        results = []
        for size in [widest] if self.dimensions else [side**2 for side in range(1, math.isqrt(widest) + 1)]:
            part = points[:, :size]
            scores = self.entropies(_whitened(part, self.clean_part(part[:count], poisons)), count)
            kept = scores[:count].topk(count - round(1.5 * poisons), largest=False).indices
            results.append((scores, self.entropies(_whitened(points[:count], points[kept]), count).mean().item()))
        return max(results, key=lambda result: result[1])

    def clean_part(self, points: Tensor, poisons: float) -> Tensor:
        """Drop, again and again, the points that stand out most under the quadratic form that varies most."""
        size = points.shape[1]
        for _ in range(8):
            if len(points) - (dropped := math.ceil(poisons / 4)) <= max(size + 1, 4):
                break
            white, form = _whitened(points, points).float(), torch.randn(size, size)
            form = form + form.T
            for _ in range(30):
                values = torch.linalg.vecdot(white @ form, white) - form.trace()
                form = (white.T * values) @ white / len(white) - values.mean() * torch.eye(size)
                form /= form.norm().clamp_min(1e-20)
            points = points[(values - values.median()).abs().topk(len(points) - dropped, largest=False).indices]
        return points

    def entropies(self, white: Tensor, count: int) -> Tensor:
        """y' Q y / trace(Q), where Q is a matrix exponential of the first `count` rows' second moment."""
        values, vectors = torch.linalg.eigh(white[:count].T @ white[:count] / count)
        scale = self.alpha / (values[-1] - 1) if values[-1] > 1 else 0
        return (white @ vectors).square() @ (scale * (values - 1)).softmax(0)


class Clusters(NamedTuple):
    scores: Tensor
    smaller: Tensor  # a bool for each point
    silhouette: float


@dataclass(frozen=True, kw_only=True)
class ActivationClustering:
    """Split each class in two by k-means, and flag the smaller cluster if it is small and well apart.

    rule=reclassify decides instead by retraining without the smaller clusters: one is poison if another class then
    claims more of it than its own. It reduces by PCA, where the paper has ICA. Chen et al. 2018.
    """

    dimensions: int = 10
    size: float = 0.35  # the largest share of its class that a poisoned cluster has
    silhouette: float = 0.25
    rule: Literal["shape", "reclassify"] = "shape"
    layer: str | None = None

    def __post_init__(self) -> None:
        require_positive(self, "dimensions", "size")

    def clusters(self, features: Tensor) -> Clusters:
        centred = features - features.mean(0)
        points = centred @ principal_axes(centred, self.dimensions)
        centres = _two_means(points)
        distances = torch.cdist(points, centres)
        if 2 * (distances[:, 0] > distances[:, 1]).sum() > len(points):
            distances = distances.flip(1)
        scores = distances[:, 0] - distances[:, 1]
        return Clusters(
            scores / points.norm(dim=1).mean().clamp_min(1e-20), scores > 0, _silhouette(points, scores > 0)
        )

    def screen(self, pool: Pool) -> Screening:
        require(not pool.trusted, "activation-clustering decides by fixed rules, and has no use for --trusted.")
        features = pool.read(pool.suspect.hidden(self.layer, rough=True), pool.images)
        scores, flagged = torch.zeros(len(features)), torch.zeros(len(features), dtype=torch.bool)
        small, table = dict[int, Tensor](), dict[int, dict[str, Any]]()
        for label, rows in pool.members.items():
            scores[rows], smaller, silhouette = self.clusters(features[rows])
            table[label] = {"label": label, "images": int(smaller.sum()), "silhouette": silhouette}
            table[label]["share"] = smaller.float().mean().item()
            if 0 < table[label]["share"] < self.size and (silhouette > self.silhouette or self.rule == "reclassify"):
                small[label] = rows[smaller]
                flagged[small[label]] = True
        if small and self.rule == "reclassify":
            model = pool.retrain(pool.images[~flagged])
            for label, rows in list(small.items()):
                counts = answers(model, pool.images[rows], pool.suspect.device).bincount()
                if (source := int(counts.argmax())) == label:
                    flagged[small.pop(label)] = False
                else:
                    table[label]["source"] = source
        return Screening(
            scores=scores,
            flagged=flagged,
            false_positive_rate=None,
            basis="fixed rules, which a clean class with two natural kinds of image meets too",
            groups=[table[label] for label in small],
            details={"classes": list(table.values())},
            not_searched=_BLIND_SPOTS,
        )


def _two_means(points: Tensor, restarts: int = 10) -> Tensor:
    """The best two centres from k-means++ starts. All the restarts run together."""
    first = points[torch.randint(len(points), (restarts,))]
    second = points[torch.multinomial(torch.cdist(first, points).square() + 1e-20, 1)[:, 0]]
    total, before = points.sum(0), None
    for _ in range(100):
        nearer = (2 * (second - first) @ points.T > (second.square() - first.square()).sum(1, keepdim=True)).float()
        if before is not None and torch.equal(nearer, before):
            break
        before, counts, sums = nearer, nearer.sum(1, keepdim=True), nearer @ points
        first, second = (total - sums) / (len(points) - counts).clamp_min(1), sums / counts.clamp_min(1)
    best = ((len(points) - counts) * first.square() + counts * second.square()).sum(1).argmax()
    return torch.stack([first[best], second[best]])


def _silhouette(points: Tensor, second: Tensor, most: int = 2000) -> float:
    """The mean over an even sample of the points, so that its cost grows no faster than the class."""
    sides, rows = torch.stack([~second, second], 1).float(), slice(None, None, math.ceil(len(points) / most))
    if sides.sum(0).min() < 2:
        return 0.0
    sums = torch.cat([torch.cdist(part, points) @ sides for part in points[rows].split(256)])
    means = sums / (sides.sum(0) - sides[rows])
    own, other = (means * sides[rows]).sum(1), (means * (1 - sides[rows])).sum(1)
    return ((other - own) / own.maximum(other).clamp_min(1e-20)).mean().item()
