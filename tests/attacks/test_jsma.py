import pytest
import torch
from toys import at_centre, linear, model_a

from stockade.attacks.jsma import Jsma, best_pair
from stockade.core.classifier import Classifier
from stockade.core.problem import Problem
from stockade.core.threats import L0


@pytest.mark.parametrize("theta", [1, -1])
def test_chooses_by_saliency_and_not_by_the_target_alone(theta):
    weights = theta * torch.tensor([[-1.0, -1, -3, 9], [3, 2, 1, 5]])
    network = linear(weights, torch.tensor([1, 0]) - weights.sum(1) / 2)
    points = Jsma(theta=theta).perturb(Classifier(network), at_centre(L0(), target=1))
    assert (points.flatten() - 0.5).tolist() == [theta / 2, 0, theta / 2, 0]


def test_on_probabilities_it_takes_the_two_that_most_raise_the_target():
    weights = torch.tensor([[3.0, -2, -2, 0], [9, 2, 2, 0]])
    network = linear(weights, torch.tensor([1, 0]) - weights.sum(1) / 2)
    for outputs, first in (("logits", 0.5), ("probabilities", 1)):
        assert Jsma(outputs=outputs).perturb(Classifier(network), at_centre(L0())).flatten()[0] == first


@pytest.mark.parametrize("correlation", [-1, 0, 1])
def test_the_pair_is_the_best_of_all_pairs(correlation):
    rise, other, chance = torch.randn(3, 40, 200, generator=torch.Generator().manual_seed(0))
    fall, allowed = other + correlation * rise, chance > -0.5
    rises, falls = rise[:, :, None] + rise[:, None], fall[:, :, None] + fall[:, None]
    valid = (rises > 0) & (falls > 0) & allowed[:, :, None] & allowed[:, None] & ~torch.eye(200, dtype=torch.bool)
    table = rises * falls * valid
    pair, helps = best_pair(rise, fall, allowed)
    assert helps.all()
    assert torch.equal(table[torch.arange(40), pair[:, 0], pair[:, 1]], table.amax((1, 2)))


def test_a_constant_logit_does_not_stop_it():
    assert model_a()(Jsma().perturb(Classifier(model_a()), at_centre(L0()))).argmax() == 1


@pytest.mark.parametrize(("gamma", "changed"), [(0.5, 6), (0.375, 6), (0.3, 0)])
def test_saturated_values_leave_and_gamma_limits_the_rounds(gamma, changed):
    weights = torch.stack([-torch.linspace(1, 1.01, 16), torch.linspace(1, 1.01, 16)])
    problem = Problem.of(torch.zeros(1, 1, 4, 4), torch.tensor([0]), L0())
    assert problem.distance(Jsma(gamma=gamma).perturb(Classifier(linear(weights, [11, 0])), problem)) == changed
