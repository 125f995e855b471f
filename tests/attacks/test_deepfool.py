import pytest
import torch
from toys import at_centre, linear, model_a, model_b

from stockade.attacks.deepfool import DeepFool
from stockade.core.classifier import Classifier
from stockade.core.errors import InputError
from stockade.core.problem import Problem
from stockade.core.threats import L2, Linf


@pytest.mark.parametrize(("threat", "distance"), [(L2(), 0.102), (Linf(), 0.0729)])
def test_one_step_crosses_a_linear_boundary(threat, distance):
    model, problem = Classifier(model_a()), at_centre(threat)
    assert problem.distance(DeepFool().perturb(model, problem)).item() == pytest.approx(distance, abs=5e-4)
    assert model.passes.backward == 1


def test_goes_to_the_nearest_class_and_not_the_runner_up():
    problem = at_centre(L2())
    points = DeepFool().perturb(Classifier(model_b()), problem)
    assert model_b()(points).argmax() == 2
    assert problem.distance(points).item() == pytest.approx(0.102, abs=5e-4)


@pytest.mark.parametrize("threat", [L2(), Linf()])
def test_gets_there_when_the_steepest_pixel_cannot_move(threat):
    network = linear([[100, 1], [0, 0]], [-0.3, 0])
    problem = Problem.of(torch.tensor([[[[0, 0.5]]]]), torch.tensor([0]), threat)
    points = DeepFool().perturb(Classifier(network), problem)
    assert problem.distance(points).item() == pytest.approx(0.204, abs=1e-3)


def test_refuses_a_target():
    with pytest.raises(InputError, match="no targeted form"):
        DeepFool().perturb(Classifier(model_b()), at_centre(L2(), target=1))
