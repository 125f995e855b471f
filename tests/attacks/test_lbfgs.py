import pytest
import torch
from toys import at_centre, model_a, model_b

from stockade.attacks.lbfgs import LBfgs, minimise_in_box
from stockade.core.classifier import Classifier
from stockade.core.threats import L2


@pytest.mark.parametrize("scale", [1, 1000])
def test_finds_the_exact_distance(scale):
    problem = at_centre(L2(), target=1)
    points = LBfgs().perturb(Classifier(lambda points: scale * model_a()(points)), problem)
    assert 0.1 <= problem.distance(points) <= 0.103


@pytest.mark.parametrize(("constant", "succeeds"), [(12.4, True), (12.6, False)])
def test_the_constant_weighs_the_distance_and_turns_at_12_5(constant, succeeds):
    seen = []
    model = Classifier(lambda points: (seen.append(points.detach()), model_a()(points))[1])
    LBfgs(rounds=1, first_constant=constant).perturb(model, at_centre(L2(), target=1))
    assert model_a()(seen[-1]).argmax() == succeeds


@pytest.mark.parametrize("target", [1, 2])
def test_reaches_the_target(target):
    points = LBfgs().perturb(Classifier(model_b()), at_centre(L2(), target))
    assert model_b()(points).argmax() == target


def test_the_solver_handles_poor_conditioning_and_bounds_for_each_row():
    curvature = torch.logspace(0, 3, 6)
    centres = torch.tensor([[0.2, 0.9, 0.4, 0.1, 0.7, 0.3], [0.6, -0.1, 0.8, 1.01, 0.2, 0.9]])

    def objective(points, rows):
        offsets = points - centres[rows]
        return (curvature * offsets**2).sum(1), 2 * curvature * offsets

    found = minimise_in_box(objective, torch.full((2, 6), 0.5), steps=35, history=10)
    assert torch.allclose(found, centres.clamp(0, 1), atol=2e-3)
