"""Tests, on a sample of the images that held, of whether the model's gradients can be trusted."""

from dataclasses import replace

from stockade.attacks import losses, unmasking
from stockade.attacks.square import Square
from stockade.auditing.blind import search_blind
from stockade.auditing.schedule import OPENING
from stockade.auditing.search import Case
from stockade.core.classifier import Classifier
from stockade.core.progress import OutOfTime


def best_guide(case: Case, truth: Classifier, tuned: Classifier) -> tuple[Classifier, bool]:
    """The source of gradients that gains most on a sample, and whether it is a repair of masked ones."""
    problem = case.problem[case.sample()]
    exact = replace(tuned, rough_forward=None)
    views = {"plain": tuned, "imprecise": exact} if tuned.rough_forward else {"plain": tuned}
    views |= {"rounding": unmasking.straight_through(exact), "preprocessing": unmasking.bridged(exact)}
    gains = {}
    with case.log.stage("Self-check: other sources of gradients", len(problem) * len(views)):
        start = problem.margin(truth(problem.clean))
        for name, view in views.items():
            try:
                found = replace(OPENING, steps=2).run(truth, view, problem, losses.margin(problem), problem.clean)
            except OutOfTime:
                raise
            except Exception:  # a model that cannot be differentiated may not take a repair either
                if name == "plain":
                    raise
                continue
            gains[name] = float((problem.margin(truth(found.point)) - start).nan_to_num(0.0).clamp_min(0).mean())
    chosen = "plain"
    for name, gain in gains.items():
        if gain > 1.1 * gains[chosen]:
            chosen = name
    case.log.signs.update({"checked": len(problem), chosen: len(case.standing)})
    return views[chosen], chosen in ("rounding", "preprocessing")


def square_rivals_gradients(case: Case, model: Classifier) -> bool:
    """Whether a few dozen blind queries gain about as much as all the gradients did, on a quarter of a sample."""
    if not len(case.standing):
        return False
    rows = case.sample()
    problem, reached = case.problem[rows], case.found.loss[rows]
    start = problem.margin(model(problem.clean))
    blind = search_blind(case, model, rows, Square(queries=16, rescale=False), stage="Self-check: gradient-free search")
    return bool((blind - start >= 0.9 * (reached - start)).float().mean() >= 0.25)
