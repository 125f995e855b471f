"""One named attack, whose points go straight to the judge."""

from collections.abc import Sequence

from torch import Tensor

from stockade.attacks.addons import AttackAddon
from stockade.auditing.search import Case
from stockade.core.catalogue import id_of
from stockade.core.classifier import Classifier
from stockade.core.errors import require
from stockade.core.problem import Attack


def wrapped(case: Case, addons: Sequence[AttackAddon]) -> Classifier:
    model = case.subject.tuned
    for addon in addons:
        model = addon.wrap(model, case.problem)
    return model


def run_attack(case: Case, attack: Attack, addons: Sequence[AttackAddon]) -> None:
    model = wrapped(case, addons)
    for rows in case.blocks(case.standing):
        problem = case.problem[rows]
        with case.log.stage(id_of(attack), len(rows)):
            points = attack.perturb(model, problem)
        require(
            isinstance(points, Tensor) and points.shape == problem.clean.shape,
            f"{id_of(attack)}.perturb must return a tensor of the same shape as problem.clean.",
        )
        case.found.point[rows] = points.detach().to(problem.clean)
