"""A student learns a frozen teacher's answers. The two need the same classes, and may differ in all else."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from stockade.attacks import losses
from stockade.attacks.losses import Loss
from stockade.attacks.pgd import near_start
from stockade.core.borrowing import copy_of
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.model import Model
from stockade.core.problem import pick
from stockade.training.batch import Batch, divergence
from stockade.training.course import Course
from stockade.training.loop import fit
from stockade.training.objectives.default import suits_muon
from stockade.training.objectives.many_steps import Iterative
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe


def softened(teacher: Tensor, student: Tensor, temperature: float) -> Tensor:
    """Each row's t^2 KL(P_t || Q_t). The factor keeps the gradient's size as the temperature changes."""
    return temperature**2 * divergence(teacher / temperature, student / temperature)


def _check_share(name: str, alpha: float) -> None:
    require(0 <= alpha <= 1, f"{name}: alpha must lie between 0 and 1, not {alpha}.")


@dataclass(frozen=True, kw_only=True)
class KnowledgeDistillation(Standard):
    """Learn the teacher's softened answers on clean images. It passes on little robustness.

    (1 - alpha) CE(x) + alpha t^2 KL(P_t(x) || Q_t(x)), with P the teacher and Q the student.
    Hinton, Vinyals and Dean 2015.
    """

    temperature: float = 4.0
    alpha: float = 0.9
    teacher: ClassVar = "logits"

    def __post_init__(self) -> None:
        require_positive(self, "temperature")
        _check_share("knowledge-distillation", self.alpha)

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        logits = model(crafted)
        taught = softened(batch.teachers[0](crafted), logits, self.temperature)
        return ((1 - self.alpha) * batch.cross_entropy(logits) + self.alpha * taught).mean()


@dataclass(frozen=True, kw_only=True)
class _Heated(Standard):
    temperature: float

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        return batch.cross_entropy(model(crafted) / self.temperature).mean()


@dataclass(frozen=True, kw_only=True)
class DefensiveDistillation(Standard):
    """Not a defence: its huge logits only blind attacks that use the softmax. It is here for the audit to break.

    A copy of the student is trained with CE(z / t), and the student on -sum P_t log Q_t. A teacher that is given
    takes the copy's place, and its own probabilities are P_t. Papernot et al. 2016; Carlini and Wagner 2017.
    """

    temperature: float = 100.0
    teacher: ClassVar = "optional"
    recipe: ClassVar = Recipe(epochs=10, optimiser="adam", rate=0.02, schedule="triangle", peak=0.2, weight_decay=0)

    def __post_init__(self) -> None:
        require_positive(self, "temperature")

    def prepare(self, model: Model, course: Course) -> Course:
        if course.teachers:
            return course
        teacher, recipe = copy_of(model), course.recipe
        side = course.side_course("teacher", _Heated(temperature=self.temperature), recipe)
        fit(teacher, side, "Training the teacher")
        return replace(course, teachers=(teacher.requires_grad_(False),), prepared={"heated": True})

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        teacher = batch.teachers[0] if batch.teachers else batch.frozen(model)  # none yet, while networks are timed
        answers = teacher(crafted) / (self.temperature if "heated" in batch.prepared else 1)
        return -(answers.softmax(1) * (model(crafted) / self.temperature).log_softmax(1)).sum(1).mean()


@dataclass(frozen=True, kw_only=True)
class _Adversarial(Iterative):
    """The authors' code averages each KL over the classes. Ours sums, as the papers do, so the rate is lower."""

    teacher: ClassVar = "logits"
    recipe: ClassVar = Recipe(weight_decay=2e-4, rate=0.05)


@dataclass(frozen=True, kw_only=True)
class Ard(_Adversarial):
    """Adversarially robust distillation: answer the attacked image as the teacher answers the clean one.

    alpha t^2 KL(P_t(x) || Q_t(x')) + (1 - alpha) CE(x), where x' raises the student's CE. Goldblum et al. 2020.
    """

    temperature: float = 30.0
    alpha: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "temperature")
        _check_share("ard", self.alpha)

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        loss = self.alpha * softened(batch.teachers[0](batch.clean), model(crafted), self.temperature)
        return (loss if self.alpha == 1 else loss + (1 - self.alpha) * batch.cross_entropy(model(batch.clean))).mean()


@dataclass(frozen=True, kw_only=True)
class Rslad(_Adversarial):
    """Robust soft labels: a robust teacher's answers replace the labels, in the attack too.

    (1 - alpha) KL(P(x) || Q(x)) + alpha KL(P(x) || Q(x')), where x' raises the second KL. Zi et al. 2021.
    """

    alpha: float = 5 / 6
    recipe: ClassVar = Recipe(weight_decay=2e-4, drops=(215 / 300, 260 / 300, 285 / 300))

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_share("rslad", self.alpha)

    def fitted(self, model: nn.Module, course: Course) -> Course:
        """In short runs Muon gave more robustness and accuracy than SGD; see docs/figures.md."""
        faster = replace(course.recipe, optimiser="muon", weight_decay=0.01, schedule="triangle")
        return replace(course, recipe=faster) if suits_muon(model, course) else course

    def start(self, batch: Batch) -> Tensor:
        return near_start(batch) if self.random_start else batch.clean

    def loss(self, view: Classifier, batch: Batch) -> Loss:
        return losses.kl_divergence(batch.prepared["answers"])

    def craft(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        answers = batch.teachers[0](batch.clean)
        return self.attack(batch.frozen(model), replace(batch, prepared={"answers": answers})), answers

    def score(self, model: nn.Module, batch: Batch, crafted: tuple[Tensor, Tensor]) -> Tensor:
        points, answers = crafted
        clean, attacked = (divergence(answers, model(pixels)) for pixels in (batch.clean, points))
        return ((1 - self.alpha) * clean + self.alpha * attacked).mean()


@dataclass(frozen=True, kw_only=True)
class Iad(_Adversarial):
    """Introspective distillation: where the attack fools the teacher, the student also leans on its own clean answer.

    t^2 KL(P_t(x) || Q_t(x')) + (1 - P(x')[y]^beta) KL(Q(x) || Q(x')). The second term begins once the share
    `warm_up` of the run is over. This is IAD-I. Zhu et al. 2022.
    """

    temperature: float = 1.0
    beta: float = 0.1
    warm_up: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "temperature")
        require_positive(self, "beta", "warm_up", or_zero=True)

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        teacher = batch.teachers[0]
        if batch.done < self.warm_up:
            return softened(teacher(batch.clean), model(crafted), self.temperature).mean()
        clean, attacked = model(batch.clean), model(crafted)
        trust = torch.exp(self.beta * pick(teacher(crafted).log_softmax(1), batch.labels))
        taught = softened(teacher(batch.clean), attacked, self.temperature)
        return (taught + (1 - trust) * divergence(clean, attacked)).mean()
