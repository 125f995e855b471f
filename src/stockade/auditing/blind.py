"""Search without gradients."""

from torch import Tensor

from stockade.attacks.addons import averaged
from stockade.attacks.ascent import Found
from stockade.attacks.square import Square
from stockade.auditing.race import NEAR
from stockade.auditing.search import Case, score
from stockade.core.classifier import Classifier

_SQUARE = "Gradient-free search (Square)"


def search_blind(
    case: Case, model: Classifier, rows: Tensor, square: Square, warm: bool = False, stage: str = _SQUARE
) -> Tensor:
    """Square on these rows; with `warm`, from their best points so far. Gives the margins that it reached."""

    def search(rows: Tensor) -> Found:
        problem = case.problem[rows]
        points, _ = square.search(model, problem, case.found.point[rows] if warm else None)
        return score(averaged(case.subject.original, 4 * model.draws), problem, points)

    return case.attempt(stage, rows, search)


def polish(case: Case, model: Classifier, scale: float, budget: int) -> None:
    """Square from the best points so far, with about four times the queries for as long as it gains."""
    for queries in (budget // 20, budget // 5, budget * 3 // 4):
        square, before = Square(queries=max(queries, 1), p_init=0.3), len(case.standing)
        waiting, gain = case.standing, 0.0
        # Outwards from the boundary, for as long as some image has gained what the next one needs.
        while len(waiting):
            gap = -case.found.loss[waiting]
            wanted = gap <= gain
            if len(waiting) == before:
                wanted[gap.argsort(stable=True)[: case.handful]] = True
            if not wanted.any():
                break
            reached = search_blind(case, model, waiting[wanted], square, warm=True)
            waiting, gain = waiting[~wanted], max(gain, float((reached + gap[wanted]).max()))
        if gain <= NEAR * scale and len(case.standing) == before:
            return
