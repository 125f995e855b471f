import pytest
import torch
from toys import at_centre, linear, model_a, model_b

from stockade.attacks.carlini_wagner import CarliniWagner
from stockade.core.classifier import Classifier
from stockade.core.problem import Problem
from stockade.core.threats import L0, L2, Linf


def distance(attack, network, problem):
    points = attack.perturb(Classifier(network), problem)
    assert problem.solved(network(points)).all()
    return problem.distance(points).item()


@pytest.mark.parametrize(("confidence", "exact"), [(0, 0.1), (0.5, 0.2)])
def test_l2_finds_the_exact_distance(confidence, exact):
    attack = CarliniWagner(steps=200, confidence=confidence)
    assert exact <= distance(attack, model_a(), at_centre(L2())) <= 1.03 * exact


def test_l2_bisects_down_from_a_constant_that_is_far_too_large():
    assert distance(CarliniWagner(steps=200), lambda points: 1000 * model_a()(points), at_centre(L2())) <= 0.103


def test_l2_reaches_a_target():
    assert distance(CarliniWagner(steps=200), model_b(), at_centre(L2(), target=2)) <= 0.103


def test_l2_aborts_rounds_that_stall():
    passes = []
    for abort_early in (False, True):
        model = Classifier(model_a())
        CarliniWagner(steps=200, rounds=2, abort_early=abort_early).perturb(model, at_centre(L2()))
        passes.append(model.passes.backward)
    assert passes[0] == 400
    assert passes[1] < 200


def test_linf_evens_out_the_perturbation():
    assert 1 / 14 <= distance(CarliniWagner(steps=50), model_a(), at_centre(Linf())) <= 0.085


def test_linf_goes_below_one_8_bit_level():
    network = linear([[3, -4, 0, 0], [0, 0, 0, 0]], [0.507, 0])
    assert 0.001 <= distance(CarliniWagner(steps=50), network, at_centre(Linf())) <= 0.0015


def test_l0_changes_one_input():
    assert distance(CarliniWagner(steps=50), model_a(), at_centre(L0())) == 1


def test_l0_keeps_the_pixels_that_matter_with_all_their_channels():
    weights = torch.full((3, 4, 4), 0.02)
    weights[:, 1, 2] = weights[:, 3, 0] = 1
    network = linear(torch.stack([0 * weights, weights]).flatten(1), [2 + weights.sum() / 2, 0])
    problem = Problem.of(torch.full((1, 3, 4, 4), 0.5), torch.tensor([0]), L0())
    points = CarliniWagner(steps=30, rate=0.1, first_constant=1).perturb(Classifier(network), problem)
    assert (points != 0.5).any(1)[0].nonzero().tolist() == [[1, 2], [3, 0]]


def test_pixels_at_0_and_1_can_move():
    problem = Problem.of(torch.tensor([[[[1.0, 0], [0, 1]]]]), torch.tensor([0]), L2())
    attack = CarliniWagner(steps=600, rounds=1, first_constant=1)
    assert distance(attack, model_a(), problem) == pytest.approx(0.8, rel=0.05)
