"""Fixed lists of named attacks, each run on the images that the ones before it left standing."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from stockade.attacks.addons import AttackAddon, Eot
from stockade.attacks.apgd import Apgd
from stockade.attacks.ascent import Found
from stockade.attacks.fab import Fab
from stockade.attacks.square import Square
from stockade.auditing.search import Case, score
from stockade.core.catalogue import id_of
from stockade.core.errors import require
from stockade.core.problem import Attack


def run_attack(case: Case, stage: str, attack: Attack, addons: Sequence[AttackAddon] = ()) -> None:
    model = case.subject.tuned
    for addon in addons:
        model = addon.wrap(model, case.problem)

    def search(rows: Tensor) -> Found:
        problem = case.problem[rows]
        points = attack.perturb(model, problem)
        require(
            isinstance(points, Tensor) and points.shape == problem.clean.shape,
            f"{id_of(attack)}.perturb must return a tensor of the same shape as problem.clean.",
        )
        return score(case.subject.original, problem, points.detach().to(problem.clean))

    case.attempt(stage, case.standing, search)


@dataclass(frozen=True, kw_only=True)
class AutoAttack:
    """The standard ensemble, unpruned and in float32: APGD, targeted APGD, targeted FAB and Square.

    Only this figure is comparable with RobustBench. A random model gets the authors' other version, APGD on two
    losses with 20 draws for each gradient. Croce and Hein 2020, and 2021 for L1.
    """

    def search(self, case: Case) -> None:
        if case.subject.original.random:
            run_attack(case, "APGD on cross-entropy, averaged over draws", Apgd(), [Eot()])
            run_attack(case, "APGD on the DLR loss, averaged over draws", Apgd(loss="dlr"), [Eot()])
            return
        sparse = case.problem.threat.norm == "l1"
        run_attack(case, "APGD on cross-entropy", Apgd(restarts=5 if sparse else 1))
        run_attack(case, "APGD towards each wrong class", Apgd(loss="dlr", targets=5 if sparse else 9))
        run_attack(case, "FAB towards each wrong class", Fab(targets=9))
        before = len(case.standing)
        run_attack(case, "Gradient-free search (Square)", Square(rescale=False))
        case.log.signs.blind_wins += before - len(case.standing)
