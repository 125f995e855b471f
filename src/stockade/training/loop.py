"""The one training loop."""

import copy
import math
import time
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from stockade.attacks.pgd import Pgd
from stockade.core.classifier import Classifier
from stockade.core.errors import require
from stockade.core.images import Images
from stockade.core.noise import Noise
from stockade.core.problem import Problem
from stockade.core.progress import progress
from stockade.core.threats import Linf, Threat
from stockade.training.objectives import Objective
from stockade.training.recipe import Recipe, crop_and_flip

_COLLAPSE = 0.2  # a fall this large in accuracy under attack, from its best, ends the run


@dataclass
class History:
    epochs: list[dict[str, float]] = field(default_factory=list)  # those whose weights were kept
    images_per_second: float = 0.0
    stopped: str | None = None  # why the run ended early


def fit(
    model: nn.Module,
    images: Images,
    objective: Objective,
    threat: Threat | None,
    recipe: Recipe,
    *,
    seed: int,
    device: torch.device,
) -> History:
    """Train `model` in place, and leave it in eval mode with the weights of its last good epoch."""
    require(len(images) >= 2, "Training needs at least 2 images.")
    optimiser = torch.optim.SGD(model.parameters(), recipe.rate, momentum=0.9, weight_decay=recipe.weight_decay)
    order = torch.Generator().manual_seed(seed % 2**63)
    noise = Noise.seeded(seed, images.indices, device)
    augment = images.shape[0] > 1 if recipe.augment is None else recipe.augment
    # Near-equal batches, so that every image is used and batch norm never meets a batch of one.
    batches = min(math.ceil(len(images) / recipe.batch_size), len(images) // 2)

    def batch_at(positions: torch.Tensor, share_of_eps: float = 1.0) -> Problem:
        chosen = images[positions]
        assert chosen.labels is not None
        budget = Linf(0) if threat is None else type(threat)(threat.eps * share_of_eps)
        return Problem(chosen.pixels(device), chosen.labels.to(device), budget, noise[positions])

    watched = batch_at(torch.randperm(len(images), generator=order)[:256])
    # The starting weights count as good, so that a trained model never comes back ruined.
    good_weights, history, seconds, step = copy.deepcopy(model.state_dict()), History(), 0.0, 0
    best = 0.0 if threat is None else _accuracy_under_attack(model.eval(), watched)
    with progress("Training", recipe.epochs * batches) as show:
        for epoch in range(1, recipe.epochs + 1):
            model.train()
            start, total = time.perf_counter(), torch.zeros((), device=device)
            for positions in torch.randperm(len(images), generator=order).tensor_split(batches):
                step += 1
                # Eps grows over the first epoch; at full size from the start, short runs learn one class only.
                batch = batch_at(positions, min(step / batches, 1))
                if augment:
                    batch = replace(batch, clean=crop_and_flip(batch.clean, batch.noise))
                optimiser.param_groups[0]["lr"] = recipe.rate_at((step - 0.5) / (recipe.epochs * batches))
                loss = objective.score(model, batch, objective.craft(model, batch))
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                total += loss.detach()
                show(step, f"epoch {epoch} of {recipe.epochs}")
            record = {"epoch": epoch, "loss": total.item() / batches}
            seconds += time.perf_counter() - start
            history.images_per_second = epoch * len(images) / seconds

            model.eval()
            if not (math.isfinite(record["loss"]) and all(weight.isfinite().all() for weight in model.parameters())):
                require(epoch > 1, "The loss became NaN or infinite in the first epoch. Lower --rate.")
                history.stopped = f"The loss became NaN or infinite in epoch {epoch}."
                break
            if threat is not None:
                record["pgd_accuracy"] = _accuracy_under_attack(model, watched)
                best = max(best, record["pgd_accuracy"])
                if best - record["pgd_accuracy"] > _COLLAPSE:
                    history.stopped = f"Robustness collapsed in epoch {epoch}."
                    break
            history.epochs.append(record)
            good_weights = copy.deepcopy(model.state_dict())
    model.load_state_dict(good_weights)
    model.zero_grad()
    return history


def _accuracy_under_attack(model: nn.Module, batch: Problem) -> float:
    classifier = Classifier(model, batch_size=64)
    return (classifier(Pgd(steps=5).perturb(classifier, batch)).argmax(1) == batch.labels).float().mean().item()
