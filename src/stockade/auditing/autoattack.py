"""AutoAttack: four named attacks, each run on the images that the ones before it left standing."""

from dataclasses import dataclass

from torch import Tensor

from stockade.attacks.addons import AttackAddon, Eot
from stockade.attacks.apgd import Apgd
from stockade.attacks.ascent import Found
from stockade.attacks.fab import Fab
from stockade.attacks.square import Square
from stockade.auditing.search import Case, score
from stockade.auditing.single import wrapped
from stockade.core.problem import Attack


def _run(case: Case, stage: str, attack: Attack, *addons: AttackAddon) -> None:
    model = wrapped(case, addons)

    def search(rows: Tensor) -> Found:
        problem = case.problem[rows]
        return score(case.subject.original, problem, attack.perturb(model, problem))

    case.attempt(stage, case.standing, search)


@dataclass(frozen=True, kw_only=True)
class AutoAttack:
    """The standard ensemble, unpruned and in float32: APGD, targeted APGD, targeted FAB and Square.

    Only this figure is comparable with RobustBench. A random model gets the authors' other version, APGD on two
    losses with 20 draws for each gradient. Croce and Hein 2020, and 2021 for L1.
    """

    def search(self, case: Case) -> None:
        if case.subject.original.random:
            _run(case, "APGD on cross-entropy, averaged over draws", Apgd(), Eot())
            _run(case, "APGD on the DLR loss, averaged over draws", Apgd(loss="dlr"), Eot())
            return
        sparse = case.problem.threat.norm == "l1"
        _run(case, "APGD on cross-entropy", Apgd(restarts=5 if sparse else 1))
        _run(case, "APGD towards each wrong class", Apgd(loss="dlr", targets=5 if sparse else 9))
        _run(case, "FAB towards each wrong class", Fab(targets=9))
        before = len(case.standing)
        _run(case, "Gradient-free search (Square)", Square(rescale=False))
        case.log.signs.blind_wins += before - len(case.standing)
