"""The default watermark."""

from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor, nn

from stockade.backdoors.suspect import answers
from stockade.core.errors import require_positive
from stockade.core.features import last_linear
from stockade.core.keys import Key
from stockade.core.model import Model
from stockade.ownership.embedding import Carrying, Embedded
from stockade.ownership.evidence import Evidence, keyed_binomial, matching
from stockade.ownership.hidden import class_centres, inputs_of
from stockade.ownership.patterns import keyed_labels, mosaics
from stockade.ownership.roles import Accused, Made, Owner, Secret
from stockade.training.batch import Batch

_WATCHED, _KEPT = 500, 0.99


@dataclass(frozen=True, kw_only=True)
class AutoMark(Embedded):
    """Keyed mosaics, each taught to have the features of a keyed class. Labels alone verify it.

    Mosaics and labels are separate draws of the key, and neither depends on any model, so the null is exactly
    binomial. The loss gains `weight` * (cross-entropy + `anchor` * cosine distance to the class's mean at the last
    hidden layer). The second term makes the mark outlast a new head. After Adi et al. 2018 and Jia et al. 2021.

    A higher rate makes the mark harder to train away, and costs more accuracy. So where the marked model keeps 99% of
    the labels of 500 held-out images, `boldness` times the rate is tried, and taken if it keeps 99% too.
    """

    triggers: int = 128
    riders: int = 32
    weight: float = 0.1
    anchor: float = 2.0
    steps: int = 1000
    boldness: float = 3.0

    def __post_init__(self) -> None:
        require_positive(self, "triggers", "riders", "weight", "steps", "rate", "boldness")
        require_positive(self, "anchor", or_zero=True)

    def drawn(self, key: Key, shape: tuple[int, ...], classes: int) -> tuple[Tensor, Tensor]:
        return mosaics(key, self.triggers, shape), keyed_labels(key, self.triggers, classes)

    def make(self, owner: Owner, key: Key) -> Made:
        if self.boldness <= 1 or len(owner.images) < 2 * _WATCHED:
            return Made(model=self._marked(owner, key))
        shuffled = owner.sample(key, len(owner.images))
        watched, owner = shuffled[:_WATCHED], replace(owner, images=shuffled[_WATCHED:])
        watched = replace(watched, labels=answers(owner.view(owner.model), watched, owner.device))
        model = self._marked(owner, key)
        if owner.threat is None and owner.accuracy(model, watched) >= _KEPT:  # labels say nothing of robustness
            bolder = replace(self, rate=self.boldness * self.rate)._marked(owner, key)
            model = bolder if owner.accuracy(bolder, watched) >= _KEPT else model
        return Made(model=model)

    def _marked(self, owner: Owner, key: Key) -> Model:
        parts = owner, *self.drawn(key, owner.images.shape, owner.classes), self.riders
        if head := last_linear(owner.sites):
            objective: Carrying = _Anchored(*parts, self, head.name, class_centres(owner, head.name, key))
        else:
            objective = Carrying(*parts)
        return self.taught(objective, lambda model: objective.is_learned(model, 0.9))

    def verify(self, suspect: Accused, secret: Secret) -> Evidence:
        triggers, labels = self.drawn(secret.key, secret.shape, secret.classes)
        return keyed_binomial(matching(suspect.labels(triggers), labels), 1 / secret.classes)


@dataclass(frozen=True, eq=False)
class _Anchored(Carrying):
    method: AutoMark
    head: str
    centres: Tensor

    def score(self, model: nn.Module, batch: Batch, crafted: tuple[Tensor, Tensor]) -> Tensor:
        (pixels, wanted), (triggers, labels), middle = crafted, self.drawn(), self.centres.mean(0)
        with inputs_of(model.get_submodule(self.head)) as hidden:
            clean, marked = self.passed(model, pixels, triggers)
        apart = 1 - F.cosine_similarity(hidden[0][len(pixels) :] - middle, self.centres[labels] - middle).mean()
        mark = F.cross_entropy(marked, labels) + self.method.anchor * apart
        return self.task_loss(clean, wanted) + self.method.weight * mark
