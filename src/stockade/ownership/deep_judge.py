"""DeepJudge: six distances between a model and a suspect."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
lazy from scipy.special import stdtrit

from stockade.attacks.climbing import adam_steps, climb
from stockade.attacks.losses import Loss
from stockade.attacks.pgd import Pgd
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.features import up_to
from stockade.core.images import Images
from stockade.core.keys import Key
from stockade.core.problem import Problem, pick
from stockade.core.threats import Linf
from stockade.ownership.evidence import Evidence, untested
from stockade.ownership.roles import Accused, Made, Owner, Secret, eight_bit, labels_of

_STATISTIC = "Jensen-Shannon divergence"
_SLACK = {"RobD": 0.9, "JSD": 0.9, "NOD": 0.6, "NAD": 0.6, "LOD": 0.6, "LAD": 0.6}


def jensen_shannon(first: Tensor, second: Tensor) -> Tensor:
    """Each row's, in nats. Zero probabilities do no harm."""
    first, second = first.double(), second.double()
    middle = (first + second) / 2
    halves = (torch.xlogy(one, one) - torch.xlogy(one, middle) for one in (first, second))
    return (next(halves) + next(halves)).sum(1).clamp_min(0) / 2


def _neurons(model: nn.Module, layer: nn.Module, batch_size: int) -> Classifier:
    """A neuron of a feature map is a channel's mean."""

    def forward(pixels: Tensor) -> Tensor:
        output = up_to(model, layer, pixels)
        return output.mean((2, 3)) if output.ndim == 4 else output.flatten(1)

    return Classifier(forward, batch_size)


def _active(outputs: Tensor) -> Tensor:
    return outputs > (outputs.amin(1, keepdim=True) + outputs.amax(1, keepdim=True)) / 2


@dataclass(frozen=True, kw_only=True)
class DeepJudge:
    """Six distances between the model and a suspect, on PGD examples and on inputs that drive single neurons.

    RobD and JSD need the suspect's probabilities. NOD, NAD, LOD and LAD need its weights, with the same layer. The
    p-value is JSD's rank among reference models; the paper's votes are shown beside it, and are no probability.
    The model is not changed. Chen et al. 2022.
    """

    seeds: int = 1000
    eps: float | None = None  # 0.03, or 0.1 for grey images
    neurons: int = 100
    steps: int = 1000

    def __post_init__(self) -> None:
        require_positive(self, "seeds", "eps", "neurons", "steps")

    def make(self, owner: Owner, key: Key) -> Made:
        known, view = owner.well_known(key, 5 * self.seeds), owner.view(owner.model)
        require(len(known), "The model gets none of the images right. Check the model and the data.")
        sureness = torch.cat([view(chunk.pixels(owner.device)).softmax(1).square().sum(1) for chunk in known.chunks()])
        seeds = known[sureness.cpu().argsort(descending=True, stable=True)[: self.seeds]]
        threat, seed = Linf(self.eps or (0.1 if seeds.shape[0] == 1 else 0.03)), int(key.integers("start", 2**31, 1))
        problem = Problem.of(seeds.pixels(owner.device), labels_of(seeds).to(owner.device), threat, seed=seed)
        images = eight_bit(Pgd(steps=10, stop_early=False).perturb(view, problem))
        answers = view((images / 255).to(owner.device)).softmax(1).cpu()
        inner = self._neuron_tests(owner, known, seeds)
        return replace(
            inner, tensors=inner.tensors | {"images": images, "labels": labels_of(seeds), "answers": answers}
        )

    def _neuron_tests(self, owner: Owner, known: Images, seeds: Images) -> Made:
        if not (early := owner.hidden_layers):
            return Made()
        layer = _neurons(owner.model, early[0].layer, owner.batch_size)
        peaks = torch.cat([layer(chunk.pixels(owner.device)) for chunk in known.chunks()]).amax(0)
        neurons = torch.arange(min(self.neurons, len(peaks)), device=owner.device)
        start, goals = seeds[neurons.cpu() % len(seeds)].pixels(owner.device), 3 * peaks[neurons].abs()
        # These are read from weights and never sent, so they may leave the range of pixels.
        rule, loss = adam_steps(0.01, projected=False), Loss(pick, (neurons,))
        tests = climb(layer, start, loss, rule, self.steps, done=lambda walk, rows: walk.loss > goals[rows])
        outputs = layer(tests)
        if not (reached := pick(outputs, neurons) > goals).any():
            return Made()
        tensors = {"tests": tests, "neurons": neurons, "outputs": outputs}
        return Made(
            tensors={name: one[reached].cpu() for name, one in tensors.items()}, layout={"layer": early[0].name}
        )

    def verify(self, suspect: Accused, secret: Secret) -> Evidence:
        own, labels = secret.tensors["answers"], secret.tensors["labels"]
        theirs = suspect.ask.about(Images.of(secret.tensors["images"], None))
        if not (answered := theirs.sum(1) > 0).any():
            return untested(_STATISTIC, "The suspect refused all the test images.")
        own, theirs, labels = own[answered], theirs[answered], labels[answered]
        right = [(one.argmax(1) == labels).double().mean().item() for one in (own, theirs)]
        distances = {"RobD": abs(right[0] - right[1]), "JSD": jensen_shannon(own, theirs).mean().item()}
        details = {"distances": distances | self._inner_distances(suspect, secret)}
        refused = 1 - len(own) / len(answered)
        return Evidence(
            statistic=_STATISTIC, value=distances["JSD"], lower_is_copy=True, refused=refused, details=details
        )

    def _inner_distances(self, suspect: Accused, secret: Secret) -> dict[str, float]:
        if (
            suspect.model is None
            or "layer" not in secret.layout
            or not (layer := suspect.layer(secret.layout["layer"]))
        ):
            return {}
        own, neurons = secret.tensors["outputs"], secret.tensors["neurons"]
        theirs = _neurons(suspect.model, layer, 32)(secret.tensors["tests"].to(suspect.device)).cpu()
        if theirs.shape != own.shape:
            return {}
        differing = (_active(own) != _active(theirs)).float()
        return {
            "NOD": pick(own - theirs, neurons).abs().mean().item(),
            "NAD": pick(differing, neurons).sum().item(),
            "LOD": (own - theirs).norm(dim=1).mean().item(),
            "LAD": differing.sum(1).mean().item(),
        }

    def weigh(self, evidence: Evidence, references: Sequence[Evidence]) -> Evidence:
        """A distance votes for a copy if it is well under the lower 99% bound of the references' mean."""
        votes = {}
        for name, distance in evidence.details["distances"].items():
            theirs = [one.details["distances"][name] for one in references if name in one.details["distances"]]
            if len(theirs) >= 2:
                margin = stdtrit(len(theirs) - 1, 0.99) * statistics.stdev(theirs) / math.sqrt(len(theirs))
                votes[name] = bool(distance <= max(_SLACK[name] * (statistics.mean(theirs) - margin), 1e-4))
        voted = {"votes": votes, "most_vote_copy": 2 * sum(votes.values()) > len(votes)} if votes else {}
        ordinary = evidence.ordinary and not voted.get("most_vote_copy")
        return replace(evidence, ordinary=ordinary, details=evidence.details | voted)
