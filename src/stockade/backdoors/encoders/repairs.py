"""Repairs for encoders. They need no labels, and any head must be fitted again afterwards."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.backdoors.encoders.adapter import features_of
from stockade.backdoors.encoders.collapse import Collapse, begin, patch_shares
from stockade.backdoors.encoders.simclr import SimClr
from stockade.backdoors.encoders.views import views
from stockade.backdoors.patient import Patient
from stockade.backdoors.repairs.default import varied
from stockade.backdoors.repairs.retraining import attended_layers, attention
from stockade.backdoors.suspect import Suspect
from stockade.backdoors.trigger import Trigger
from stockade.core.borrowing import afresh
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.features import capturing
from stockade.core.model import Model
from stockade.training.batch import Batch
from stockade.training.learner import Learner
from stockade.training.recipe import Recipe

_LIFE = 60  # rounds of one search
_RECIPE = Recipe(batch_size=32, optimiser="lamb", schedule="triangle", peak=0.1, weight_decay=0, augment=False)


class Chase:
    """The triggers to unlearn: the suspect's, that of a search which follows the model, and those that it left."""

    def __init__(self, suspect: Suspect, found: list[Trigger], usual: Tensor) -> None:
        self.suspect, self.spent = suspect, list[Trigger]()
        # Where the scan's trigger moves the features. The true one moves them the same way.
        self.lure = F.normalize(suspect.fast(found[0](suspect.pixels[:64]))).mean(0) - usual
        small, large = patch_shares(suspect.shape)
        self.style = Collapse(share=small, rounds=_LIFE, lure=self.lure)
        # A free search finds speckles, and unlearning those alone leaves a solid patch working.
        unit = max(min(suspect.shape[1:]) // 32, 1)
        solid = (replace(self.style, share=large, grain=grain * unit) for grain in (2, 3, 4))
        self.first = found + [begin(suspect, style, suspect.fast).run(_LIFE).triggers[0] for style in solid]
        self.search = begin(suspect, self.style, suspect.fast)

    def advance(self, model: Classifier) -> None:
        if self.search.state["rounds"].item() >= _LIFE:
            self.spent.append(self.search.triggers[0])
            self.search = begin(self.suspect, self.style, model)
        replace(self.search, model=replace(model, batch_size=self.style.images)).run(1)

    def stamp(self, pixels: Tensor) -> Tensor:
        groups = [self.first, [self.search.triggers[0]], self.first, self.spent or self.first]
        parts = zip(groups, pixels.tensor_split(len(groups)), strict=True)
        return torch.cat([varied(group[int(torch.randint(len(group), ()))], part, 2, 1) for group, part in parts])


@dataclass(frozen=True, kw_only=True)
class EncoderRepair:
    """Teaches an encoder to give triggered images the features that it gives them without the trigger.

    The triggers are the scan's, and each new one that turns up meanwhile. Clean images keep their features.
    """

    steps: int = 500
    rate: float = 2e-3  # as a share of each weight tensor's size
    weight: float = 0.3  # of the loss on triggered images
    push: float = 0.3  # how far a trigger is to move the features the other way

    def __post_init__(self) -> None:
        require_positive(self, "steps", "rate", "weight")
        require_positive(self, "push", or_zero=True)

    def repair(self, patient: Patient) -> Model:
        found = patient.scan()
        require(found.triggers, "The first scan gave no trigger. Raise --minutes.")
        images = patient.images[: self.steps * _RECIPE.batch_size]
        wanted = F.normalize(features_of(patient.suspect.subject.tuned, images, patient.device))
        chase = Chase(patient.suspect, [one.trigger for one in found.triggers], wanted.mean(0))
        # An encoder that was not accused has little to gain, and as much to lose.
        method = replace(self, weight=self.weight / 10, rate=self.rate / 4) if found.verdict == "clean" else self
        recipe, prepared = replace(_RECIPE, rate=method.rate), {"chase": chase, "wanted": wanted}
        return patient.train(patient.copy(), method, recipe, images=images, budget=self.steps, prepared=prepared)

    def step(self, learner: Learner, batch: Batch) -> Tensor:
        batch.prepared["chase"].advance(learner.frozen())
        return learner.learn(batch, self.craft(learner.model, batch))

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        return torch.cat([batch.clean, batch.prepared["chase"].stamp(batch.clean[: -(-len(batch) // 2)])])

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        wanted = batch.prepared["wanted"][batch.positions]
        # In eval mode, or triggered images would shift the batch statistics.
        clean, stamped = F.normalize(model.eval()(crafted)).tensor_split([len(batch)])
        aim = F.normalize(wanted[: len(stamped)] - self.push * batch.prepared["chase"].lure)
        kept, ignored = (clean - wanted).square().sum(1).mean(), (stamped - aim).square().sum(1).mean()
        return kept + self.weight * ignored


@dataclass(frozen=True, kw_only=True)
class EncoderDistillation:
    """A new encoder learns a fine-tuned copy's attention and features, on clean images, where no trigger appears.

    A large encoder cannot be learned again from a few images: epochs=0 returns the fine-tuned copy.
    Han et al. 2024.
    """

    teacher_epochs: int = 3  # of simclr, for each
    student_epochs: int = 3
    epochs: int = 15
    beta: float = 1000
    rate: float = 1e-3

    def __post_init__(self) -> None:
        require_positive(self, "teacher_epochs", "student_epochs", "epochs", "beta", or_zero=True)
        require_positive(self, "rate")

    def repair(self, patient: Patient) -> Model:
        recipe = Recipe(optimiser="adam", rate=self.rate, drops=(), weight_decay=0, augment=False)

        def contrasted(model: Model, epochs: int) -> Model:
            if epochs:
                with (method := SimClr()).projecting(model, patient.probe):
                    patient.train(model, method, replace(recipe, epochs=epochs))
            return model

        teacher = contrasted(patient.copy(), self.teacher_epochs).eval()
        if not self.epochs:
            return teacher
        student = contrasted(afresh(patient.copy()), self.student_epochs)
        patient.speed.lay_out(teacher)
        prepared = {"teacher": teacher, "layers": attended_layers(patient)}
        return patient.train(student, self, replace(recipe, epochs=self.epochs), prepared=prepared)

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        return views(batch.clean, SimClr.smallest)

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        teacher, layers = batch.prepared["teacher"], batch.prepared["layers"]
        with torch.no_grad(), capturing(list(map(teacher.get_submodule, layers))) as wanted:
            aim = teacher(crafted)
        with capturing(list(map(model.get_submodule, layers))) as found:
            loss = 1 - F.cosine_similarity(model(crafted), aim).mean()
        for mine, theirs in zip(found, wanted, strict=True):
            loss = loss + self.beta * F.mse_loss(attention(mine), attention(theirs))
        return loss
