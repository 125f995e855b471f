import pytest
import torch
from toys import at_centre, labelled_by, model_a, model_b, small_cnn

from stockade.attacks.fab import Fab
from stockade.core.classifier import Classifier
from stockade.core.errors import InputError
from stockade.core.problem import Problem
from stockade.core.threats import L1, L2, Linf


@pytest.mark.parametrize("targets", [0, 9])
@pytest.mark.parametrize(("threat", "exact"), [(Linf(), 1 / 14), (L2(), 0.1), (L1(), 0.125)])
def test_finds_the_exact_distance(threat, exact, targets):
    problem = at_centre(threat)
    points = Fab(steps=5, targets=targets).perturb(Classifier(model_a()), problem)
    assert problem.solved(model_a()(points))
    assert exact <= problem.distance(points) <= 1.001 * exact


@pytest.mark.parametrize(
    ("options", "target", "reached", "distance"),
    [({}, None, 2, 0.1), ({"targets": 1}, None, 1, 0.4), ({"targets": 2}, None, 2, 0.1), ({}, 1, 1, 0.4)],
)
def test_ends_in_the_nearest_class_that_it_may_try(options, target, reached, distance):
    problem = at_centre(L2(), target)
    points = Fab(steps=10, **options).perturb(Classifier(model_b()), problem)
    assert model_b()(points).argmax() == reached
    assert problem.distance(points).item() == pytest.approx(distance, rel=0.01)


def test_steps_overshoot_pull_towards_the_clean_image_and_draw_back():
    seen = []
    model = Classifier(lambda points: (seen.append(points.detach()), model_a()(points))[1])
    Fab(steps=2).perturb(model, at_centre(L2()))
    alpha = 0.0055 / 0.1055
    second_step = (1 - alpha) * (0.0945 + 1.05 * 0.0055) + alpha * 0.105
    assert L2().size(torch.cat(seen[2:5]) - 0.5).tolist() == pytest.approx([0.105, 0.0945, second_step], abs=2e-5)


def test_rows_broken_within_the_budget_skip_later_runs():
    for eps, runs in ((0.45, 1), (0.2, 3), (0.05, 6)):
        model = Classifier(model_b())
        points = Fab(steps=4, targets=9, restarts=2).perturb(model, at_centre(Linf(eps)))
        assert model.passes.backward == 4 * runs
        assert model_b()(points).argmax() != 0, "a success beyond the budget is returned too"


@pytest.mark.parametrize(("threat", "radius"), [(L2(), 0.105 / 2), (L1(0.05), 0.025), (Linf(0.02), 0.01)])
def test_a_restart_begins_at_half_the_best_distance_or_half_the_budget(threat, radius):
    seen = []
    model = Classifier(lambda points: (seen.append(points.detach()), model_a()(points))[1])
    Fab(steps=1, restarts=2).perturb(model, at_centre(threat))
    assert threat.size(seen[3] - 0.5).item() == pytest.approx(radius, abs=1e-5)


def test_cost_is_flat_in_the_class_count():
    network = small_cnn(classes=1000)
    model = Classifier(network)
    Fab(steps=2).perturb(model, Problem.of(*labelled_by(network, 1), L2()))
    assert model.passes.backward == 2 * 9


def test_a_chosen_target_excludes_the_option_targets():
    with pytest.raises(InputError, match="target"):
        Fab(targets=3).perturb(Classifier(model_b()), at_centre(L2(), target=1))
