"""Multinomial logistic regression on fixed features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def fit_logistic(head: nn.Linear, features: Tensor, labels: Tensor, decay: float | None = None) -> float:
    """Set the head's weights, and give the final loss.

    `decay` is the L2 weight on the standardised features. By default it grows with the features for each image.
    """
    decay = decay or 0.1 * features.shape[1] / len(features)
    spread, mean = torch.std_mean(features, 0, correction=0)
    spread = spread.clamp_min(0.01 * spread.mean() + 1e-12)  # a dead feature must not get a huge weight
    standard = (features - mean) / spread
    weight, bias = (torch.zeros_like(part, requires_grad=True) for part in (head.weight, head.bias))
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=200, history_size=20, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = F.cross_entropy(F.linear(standard, weight, bias), labels) + decay * weight.square().sum() / 2
        value.backward()
        return value.detach()

    optimiser.step(loss)
    with torch.no_grad():
        head.weight.copy_(weight / spread)
        head.bias.copy_(bias - head.weight @ mean)
    return loss().item()
