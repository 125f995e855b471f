"""The default repair."""

from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.backdoors.budgeted import Patch, Pattern
from stockade.backdoors.finding import Finding
from stockade.backdoors.inversion import Inversion, arms_for
from stockade.backdoors.patient import Patient
from stockade.backdoors.suspect import ANY, Suspect
from stockade.backdoors.trigger import Aim, Trigger, successes
from stockade.core.borrowing import copy_of
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.model import Model
from stockade.training.batch import Batch, divergence
from stockade.training.learner import Learner
from stockade.training.recipe import Recipe

_LIFE = 40  # rounds of one search
_TEMPERATURE = 3
_DEAD = 0.025  # the success of a trigger that no longer works
_RECIPE = Recipe(batch_size=48, optimiser="lamb", schedule="triangle", peak=0.1, weight_decay=0)


def varied(trigger: Trigger, pixels: Tensor, strongest: float, widest: int) -> Tensor:
    """The images with stronger or wider forms of the trigger. The smallest one that works is a sliver of the true."""
    factors = 0.7 * (strongest / 0.7) ** torch.rand(len(pixels), 1, 1, 1, device=pixels.device)
    if trigger.offset is not None:
        return Trigger(offset=trigger.offset * factors)(pixels)
    assert trigger.mask is not None
    reach = int(torch.randint(widest + 1, ())) * max(min(pixels.shape[2:]) // 32, 1)
    mask = F.max_pool2d(trigger.mask, 2 * reach + 1, 1, reach) if reach else (trigger.mask * factors).clamp(max=1)
    return replace(trigger, mask=mask)(pixels)


class Hunt:
    """The triggers to unlearn: the scan's, those of searches that follow the model, and those that they left."""

    def __init__(self, suspect: Suspect, found: Finding) -> None:
        self.suspect, self.rounds = suspect, 0
        self.first = [(one.trigger, one.aim) for one in found.triggers]
        self.aims = list(dict.fromkeys(one.aim for one in found.triggers))
        # Beyond the usual class's size it would be adversarial training, which costs accuracy.
        sizes = [torch.tensor(found.details[name]) for name in ("patch", "pattern")]
        self.most = [min(column.median().item(), 4 * column.min().item()) for column in sizes]
        self.spent: list[tuple[Trigger, Aim]] = []
        self.searches = self._fresh()

    def _fresh(self) -> list[Inversion]:
        searches = []
        for style, most in zip((Patch(rounds=_LIFE), Pattern(rounds=_LIFE)), self.most, strict=True):
            for search in Inversion.blocks(self.suspect, style, arms_for(self.aims, self.suspect.device)):
                search.state["most"] = search.state["most"].clamp(max=most)
                searches.append(search)
        return searches

    def _live(self) -> list[tuple[Trigger, Aim]]:
        return [(search.triggers[arm], aim) for search in self.searches for arm, aim in enumerate(search.aims)]

    def advance(self, model: Classifier) -> None:
        self.rounds += 1
        if self.rounds % _LIFE == 0:
            self.spent += self._live()
            self.searches = self._fresh()
        for search in self.searches:
            replace(search, model=model).run(1)

    def leak(self, patient: Patient, model: Model) -> float:
        """How well the best of the scan's triggers still works on the watched images, less half of the usual errors."""
        frozen, gains = Classifier(model, patient.batch_size), [0.0]
        for trigger, aim in self.first:
            forms = partial(varied, trigger, strongest=2, widest=0), torch.clone
            (hits, victims), (usual, _) = (
                successes(frozen, patient.watched, form, aim, patient.device) for form in forms
            )
            gains.append((hits - usual / 2) / max(victims, 1))
        return max(gains)

    def stamp(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The images, each with some trigger; and that trigger's target."""
        groups, stamped, targets = [self.first, self._live(), self.spent or self.first] * 2, [], list[int]()
        for group, part in zip(groups, pixels.tensor_split(len(groups)), strict=True):
            trigger, aim = group[int(torch.randint(len(group), ()))]
            stamped.append(varied(trigger, part, *((5, 2) if group is self.first else (1.5, 1))))
            targets += [ANY if aim.target is None else aim.target] * len(part)
        return torch.cat(stamped), torch.tensor(targets, device=pixels.device, dtype=torch.long)


@dataclass(frozen=True, kw_only=True)
class AutoRepair:
    """Unlearns the scan's triggers, and each new one that turns up meanwhile, and keeps the model's own answers.

    If the scan accused nothing, it treats the most suspect class, and keeps as much of the change as costs no accuracy.
    """

    steps: int = 270
    rate: float = 2.5e-3  # as a share of each weight tensor's size
    push: float = 1  # how far a trigger is to count against its target, in deviations of the logits
    weight: float = 0.6  # of the loss on triggered images
    cost: float = 0.01  # if it loses more accuracy, up to two short runs with little weight on triggers follow

    def __post_init__(self) -> None:
        require_positive(self, "steps", "rate", "weight")
        require_positive(self, "push", "cost", or_zero=True)

    def repair(self, patient: Patient) -> Model:
        found = patient.scan()
        require(found.triggers, "The first scan gave no trigger. Raise --minutes.")
        hunt, short = Hunt(patient.suspect, found), -(-self.steps // 3)

        def trained(model: Model, weight: float, steps: int, pace: float) -> Model:
            recipe = replace(_RECIPE, rate=pace * self.rate)
            method = replace(self, weight=weight * self.weight)
            return patient.train(copy_of(model), method, recipe, budget=steps, prepared={"hunt": hunt})

        if found.verdict == "clean":
            changed = trained(patient.copy(), 0.05, short, 0.5)
            return patient.boldest("share of the change", (1, 0.7, 0.5), partial(_partly, patient, changed), 0.005)

        model = trained(patient.copy(), 1, self.steps, 1)
        for weight in (2.0, 4.0):  # while the triggers still work
            if not patient.deadline.passed and hunt.leak(patient, model) > _DEAD:
                model = trained(model, weight, short, 1.5)
        floor = _accuracy(patient, patient.model) - self.cost
        for weight in (0.05, 0.01):  # to win accuracy back, as long as they stay dead
            if patient.deadline.passed or _accuracy(patient, model) >= floor:
                break
            if hunt.leak(patient, eased := trained(model, weight, short, 0.5)) > _DEAD:
                break
            model = eased
        return model

    def craft(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """A third of the images get a trigger. The rest are mixed a little, so that a few images go further."""
        hunt, count = batch.prepared["hunt"], len(batch) // 3
        shares = 0.4 * torch.rand(len(batch), 1, 1, 1, device=batch.clean.device) ** 2
        shares[:count] = 0
        clean = batch.clean.lerp(batch.clean.roll(1, 0), shares)
        answers, (stamped, targets) = hunt.suspect.fast(clean), hunt.stamp(clean[:count])
        aimed = targets[:, None] == torch.arange(answers.shape[1], device=answers.device)
        answers[:count] -= self.push * answers.std(1).mean() * (aimed & (answers[:count].argmax(1) != targets)[:, None])
        # Images of a target count for more: they alone say where that class still belongs.
        own = answers[count:].softmax(1)[:, [aim.target for aim in hunt.aims if aim.target is not None]].sum(1)
        return torch.cat([stamped, clean[count:]]), answers, 1 + 3 * own

    def step(self, learner: Learner, batch: Batch) -> Tensor:
        if learner.updates % 2 == 0:
            batch.prepared["hunt"].advance(learner.frozen())
        return learner.learn(batch, self.craft(learner.model, batch))

    def score(self, model: nn.Module, batch: Batch, crafted: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        (pixels, answers, weights), count = crafted, len(batch) // 3
        # In eval mode, or triggered images would shift the batch statistics.
        losses = divergence(answers / _TEMPERATURE, model.eval()(pixels) / _TEMPERATURE)
        return self.weight * losses[:count].sum() / max(count, 1) + (weights * losses[count:]).mean()


def _accuracy(patient: Patient, model: Model) -> float:
    """The watched images alone are too few. The others serve too, since their labels were never trained on."""
    parts = patient.images[:1600], patient.watched
    return sum(len(part) * patient.accuracy(model, part) for part in parts) / sum(map(len, parts))


@torch.no_grad()
def _partly(patient: Patient, changed: Model, share: float) -> Model:
    between = patient.copy()
    for weight, end in zip(between.parameters(), changed.parameters(), strict=True):
        weight.lerp_(end, share)
    return between
