"""Turning a detector's measurements into one score. Each is fitted once, and then is only tensors."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from sklearn.ensemble import RandomForestClassifier
lazy from sklearn.linear_model import LogisticRegression

from stockade.core.classifier import with_gradient_of
from stockade.training.batch import Batch
from stockade.training.objectives.one_step import Standard

_DEPTH = 24


def labelled(harmless: list[Tensor], attacked: Tensor) -> tuple[Tensor, Tensor]:
    """All the rows, and 1 for those that were attacked."""
    rows = torch.cat([*harmless, attacked])
    return rows, (torch.arange(len(rows), device=rows.device) >= len(rows) - len(attacked)).long()


@dataclass(frozen=True, kw_only=True)
class Binary(Standard):
    """The objective of a network with one output, for labels of 0 and 1."""

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(model(crafted)[:, 0], batch.labels.float())


def fit_logistic(rows: Tensor, labels: Tensor) -> Tensor:
    """The weights and then the bias, with the standardisation folded in."""
    mean, spread = rows.double().mean(0), rows.double().std(0).clamp_min(1e-9)
    fitted = LogisticRegression(max_iter=1000).fit(((rows - mean) / spread).cpu().numpy(), labels.cpu().numpy())
    weight = torch.from_numpy(fitted.coef_[0]).to(mean) / spread
    return torch.cat([weight, (fitted.intercept_[0] - weight @ mean)[None]]).float()


def fit_forest(rows: Tensor, labels: Tensor, trees: int, seed: int) -> dict[str, Tensor]:
    """All the trees' nodes in one table, where a leaf is its own child."""
    forest = RandomForestClassifier(trees, max_depth=_DEPTH, random_state=seed % 2**32, n_jobs=torch.get_num_threads())
    grown = [tree.tree_ for tree in forest.fit(rows.cpu().numpy(), labels.cpu().numpy()).estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in grown[:-1])])
    children = [
        root + np.where(tree.children_left < 0, np.arange(tree.node_count), [tree.children_left, tree.children_right]).T
        for root, tree in zip(roots, grown, strict=True)
    ]
    return {
        "roots": torch.from_numpy(roots),
        "branches": torch.from_numpy(np.concatenate(children)),
        "columns": torch.from_numpy(np.concatenate([tree.feature for tree in grown])).clamp_min(0),
        "cuts": torch.from_numpy(np.concatenate([tree.threshold for tree in grown])).float(),
        "shares": torch.from_numpy(np.concatenate([tree.value[:, 0, 1] for tree in grown])).float(),
    }


def forest_score(rows: Tensor, forest: nn.Module) -> Tensor:
    table = dict(forest.named_buffers(recurse=False))
    nodes = table["roots"].expand(len(rows), -1)
    for _ in range(_DEPTH):
        nodes = table["branches"][nodes, (rows.gather(1, table["columns"][nodes]) > table["cuts"][nodes]).long()]
    return table["shares"][nodes].mean(1)


def highest_rank(statistics: Tensor, clean: Tensor) -> Tensor:
    """The largest of each row's ranks among the clean values, which are sorted, a row for each statistic.

    Ties take the lowest rank. Between and beyond the clean values it goes on rising, or scores would tie, and no
    threshold would give the rate asked for. The gradient is that of the statistic which decides.
    """
    values = statistics.detach().T.contiguous()
    above = torch.searchsorted(clean, values).clamp(1, clean.shape[1] - 1)
    low, high = clean.gather(1, above - 1), clean.gather(1, above)
    ranks = (above - 1 + ((values - low) / (high - low).clamp_min(1e-30)).clamp(0, 1)).T / clean.shape[1]
    scaled = (statistics - clean[:, -1]) / clean.std(1).clamp_min(1e-12)
    return with_gradient_of(ranks + scaled.detach().relu(), scaled).amax(1)
