"""Repairs that remove channels."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stockade.backdoors.patient import Patient
from stockade.backdoors.repairs.gates import LEARNED, NORMS, Gated, gated_layers, pruned
from stockade.backdoors.repairs.retraining import FineTuning
from stockade.backdoors.suspect import answers
from stockade.core.borrowing import in_eval_mode
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.features import convolutional
from stockade.core.layers import norm_as_affine
from stockade.core.model import Model
from stockade.core.threats import per_image
from stockade.training.batch import Batch
from stockade.training.learner import Learner
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe

_THRESHOLDS = tuple(step / 20 for step in range(18, 0, -1))
_GATE_RECIPE = Recipe(rate=0.2, drops=(), weight_decay=0)


@dataclass(frozen=True, kw_only=True)
class FinePruning(FineTuning):
    """Removes the last map's least active channels until accuracy falls by `cost`, then fine-tunes without them.

    Liu, Dolan-Gavitt and Garg 2018.
    """

    cost: float = 0.04

    def reader(self, patient: Patient) -> tuple[str, int]:
        """The layer that reads the last map, or else the last hidden layer; and how many channels that has."""
        learned = [site for site in patient.sites if isinstance(site.layer, LEARNED)]
        require(len(learned) > 1, "fine-pruning needs a convolution or a hidden layer. Use another repair.")
        maps = [site for site in convolutional(patient.model, patient.sites) if site.shape[1:] != (1, 1)]
        if maps and isinstance(learned[-1].layer, nn.Linear):
            later = patient.sites[patient.sites.index(maps[-1]) :]
            site = next(site for site in later if isinstance(site.layer, nn.Linear) and len(site.takes) == 1)
            if site.takes[0] % maps[-1].shape[0] == 0:
                return site.name, maps[-1].shape[0]
        return learned[-1].name, learned[-1].takes[0]

    def repair(self, patient: Patient) -> Model:
        name, channels = self.reader(patient)
        require(
            "weight" in dict(patient.model.get_submodule(name).named_parameters()),
            f"The layer {name[8:]} computes its weight from others, so it cannot be pruned. Use another repair.",
        )
        activity = torch.zeros(channels, device=patient.device)

        def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            activity.add_(inputs[0].reshape(len(inputs[0]), channels, -1).abs().mean(2).sum(0))

        with torch.no_grad(), patient.model.get_submodule(name).register_forward_pre_hook(note):
            for pixels in patient.batches():
                patient.model(pixels)

        model, order, stride = patient.copy(), activity.argsort(stable=True), math.ceil(channels / 100)
        weight = model.get_parameter(f"{name}.weight")

        def kept(count: int) -> Tensor:
            """Zeros for the columns that read the first so many channels."""
            factors = torch.ones_like(activity).index_fill_(0, order[:count], 0)
            return factors.repeat_interleave(weight.shape[1] // channels).view(1, -1, *(1,) * (weight.ndim - 2))

        whole, count = weight.detach().clone(), 0
        while count + stride < channels:
            weight.data = whole * kept(count + stride)
            if patient.accuracy(model) < patient.baseline - self.cost:
                break
            count += stride
        weight.data, columns = whole * kept(count), kept(count)
        patient.notes.append(f"It removed {count} of the {channels} channels that {name[8:]} reads.")
        with weight.register_hook(lambda gradient: gradient * columns):
            return self.tuned(patient, model)


@dataclass(frozen=True, kw_only=True)
class _GateSearch(Standard):
    threshold: float | None = None  # by default the highest that costs at most `cost` of accuracy
    cost: float = 0.02
    alpha: float = 0.2

    def __post_init__(self) -> None:
        require_positive(self, "alpha")
        require_positive(self, "threshold", "cost", or_zero=True)

    def step(self, learner: Learner, batch: Batch) -> Tensor:
        with learner.course.speed.applied(learner.course.device):
            crafted = self.craft(learner.model, batch)
        loss = learner.learn(batch, crafted)
        learner.weights[0].data.clamp_(0, 1)
        return loss

    def prune(self, patient: Patient, gated: Gated) -> Model:
        def below(threshold: float) -> Model:
            return pruned(patient, gated.by_layer(gated.gates < threshold))

        if self.threshold is not None:
            return below(self.threshold)
        return patient.boldest("threshold on the gates", _THRESHOLDS, below, self.cost)


@dataclass(frozen=True, kw_only=True)
class Anp(_GateSearch):
    """Learns a gate for each channel under the worst noise on the gates, and removes the channels that it closes.

    The authors' settings are steps=2000,threshold=0.2. Wu and Wang 2021.
    """

    steps: int = 300
    eps: float = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "steps", "eps")

    def repair(self, patient: Patient) -> Model:
        gated = Gated(patient.copy(), list(gated_layers(patient)))
        return self.prune(patient, patient.train(gated, self, _GATE_RECIPE, budget=self.steps))

    def craft(self, model: Any, batch: Batch) -> Tensor:
        noise = model.gates.new_empty(2, len(model.gates)).uniform_(-self.eps, self.eps).requires_grad_()
        (gradient,) = torch.autograd.grad(batch.cross_entropy(model(batch.clean, noise)).mean(), noise)
        return (noise.detach() + self.eps * gradient.sign()).clamp(-self.eps, self.eps)

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        calm, noisy = (batch.cross_entropy(model(batch.clean, noise)).mean() for noise in (None, crafted))
        return self.alpha * calm + (1 - self.alpha) * noisy


class _Forgetting(Standard):
    def step(self, learner: Learner, batch: Batch) -> Tensor:
        with learner.course.speed.applied(learner.course.device):
            logits = learner.model(batch.clean)
        loss = learner.backward(-batch.cross_entropy(logits).mean())
        batch.prepared["right"].append((logits.argmax(1) == batch.labels).float().mean().item())
        nn.utils.clip_grad_norm_(learner.weights, 20)
        learner.update()
        return loss


@dataclass(frozen=True, kw_only=True)
class Rnp(_GateSearch):
    """Makes a copy forget the clean task, recovers it with gates alone, and removes the channels that had to close.

    Li, Lyu, Ma, Koren, Lyu, Li and Jiang 2023.
    """

    epochs: int = 20  # of recovery, and at most of forgetting

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "epochs")

    def forgetful(self, patient: Patient) -> Model:
        goal, right = max(0.2, 1.2 / patient.classes), list[float]()
        recipe = Recipe(epochs=self.epochs, rate=0.01, drops=())
        model = patient.train(
            patient.copy(), _Forgetting(), recipe, prepared={"right": right}, until=lambda: right[-1] <= goal
        )
        said = answers(Classifier(in_eval_mode(model), patient.batch_size), patient.watched, patient.device)
        patient.notes.append(
            f"After forgetting, the commonest answer is {patient.images.class_name(int(said.mode().values))}."
            if right[-1] <= goal
            else f"Forgetting never brought accuracy down to {goal:.0%}, so the gates say little. Raise epochs=."
        )
        return model

    def repair(self, patient: Patient) -> Model:
        names = list(gated_layers(patient))
        gated = Gated(self.forgetful(patient), names)
        return self.prune(patient, patient.train(gated, self, replace(_GATE_RECIPE, epochs=self.epochs)))

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        return self.alpha * super().score(model, batch, crafted)


def lipschitz_bounds(patient: Patient) -> dict[str, Tensor]:
    """For each layer to prune, the largest singular value of each channel's filter."""
    layers, makers, filters = gated_layers(patient), list[tuple[Tensor, Any]](), dict[str, Tensor]()
    if not isinstance(next(iter(layers.values())), NORMS):
        filters = {name: layer.weight for name, layer in layers.items()}

    def pair(name: str, inputs: tuple[Tensor, ...]) -> None:
        # By data flow: in a pre-activation network, a norm does not belong to the convolution declared before it.
        for output, maker in makers:
            if output is inputs[0] and layers[name].running_var is not None:
                filters[name] = maker.weight * per_image(norm_as_affine(layers[name])[0], maker.weight)

    with torch.no_grad(), ExitStack() as hooks:
        for site in patient.sites:
            if isinstance(site.layer, LEARNED):
                hooks.enter_context(site.layer.register_forward_hook(lambda one, _, out: makers.append((out, one))))
            elif site.name in layers:
                hooks.enter_context(site.layer.register_forward_pre_hook(lambda _, got, n=site.name: pair(n, got)))
        patient.model(patient.probe)
    require(filters, "clp found no batch norm that reads a convolution. Use another repair.")
    return {
        name: torch.linalg.matrix_norm(weight.detach().reshape(*weight.shape[:2], -1), 2)
        for name, weight in filters.items()
    }


@dataclass(frozen=True, kw_only=True)
class Clp:
    """Removes the channels whose Lipschitz bound lies `u` deviations above their layer's mean. It needs no data.

    By default u is the lowest that costs at most `cost` of accuracy, or 3 without data. Zheng, Tang, Li and Liu 2022.
    """

    u: float | None = None
    cost: float = 0.02
    needs_data: ClassVar = False

    def __post_init__(self) -> None:
        require_positive(self, "u", "cost", or_zero=True)

    def repair(self, patient: Patient) -> Model:
        bounds = lipschitz_bounds(patient)

        def above(u: float) -> Model:
            outliers = {name: values > values.mean() + u * values.std() for name, values in bounds.items()}
            return pruned(patient, outliers, ("weight", "bias"))

        if self.u is not None or not len(patient.watched):
            return above(3 if self.u is None else self.u)
        return patient.boldest("value of u", (step / 4 for step in range(4, 25)), above, self.cost)
