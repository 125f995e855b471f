import pytest
import torch
from toys import CENTRE, Calls, at_centre, exactly_robust, linear_task, model_a, model_b

from stockade.attacks import losses
from stockade.attacks.apgd import Apgd, checkpoints, halving_steps
from stockade.attacks.ascent import Walk
from stockade.core.classifier import Classifier
from stockade.core.problem import Problem
from stockade.core.threats import L1, L2, Linf


def test_checkpoints():
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1000, 7)])
def test_dlr_ignores_scale_and_shift(scale, shift):
    logits, problem = model_b()(CENTRE) * scale + shift, at_centre(Linf(0.1))
    assert losses.dlr(problem)(logits).item() == pytest.approx(-1 / 3, abs=1e-4)
    assert losses.rival_dlr(problem.labels, torch.tensor([2]))(logits).item() == pytest.approx(-0.4615, abs=1e-4)


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize(("eps", "answer"), [(0.11, 2), (0.09, 0)])
def test_targeted_form_finds_the_nearest_class(scale, eps, answer):
    network = Calls(model_b(), lambda network, x: network(x) * scale)
    assert network(Apgd(loss="dlr", targets=9).perturb(Classifier(network), at_centre(Linf(eps)))).argmax() == answer


@pytest.mark.parametrize("attack", [Apgd(loss="dlr"), Apgd(loss="dlr", targets=9)])
def test_two_classes_fall_back_to_the_margin(attack):
    assert model_a()(attack.perturb(Classifier(model_a()), at_centre(Linf(0.08)))).argmax() == 1


def sizes_under(loss_at):
    walk, rule, sizes = Walk(at_centre(Linf(0.1)), CENTRE), halving_steps(100), {}
    for walk.step in range(60):
        walk.loss, walk.gradient = torch.tensor([float(loss_at(walk.step))]), torch.ones_like(CENTRE)
        walk.point = rule(walk)
        sizes[walk.step] = round(walk.memory["size"].item(), 4)
    return [sizes[step] for step in (21, 22, 40, 41, 57)]


def test_the_step_halves_only_when_progress_stalls():
    assert sizes_under(lambda step: step) == [0.2] * 5
    assert sizes_under(lambda step: step % 2) == [0.2, 0.1, 0.1, 0.05, 0.025]
    # Always rising, but below an early peak: it halves at every other checkpoint, and not at the first.
    assert sizes_under(lambda step: 100 if step == 1 else step) == [0.2, 0.2, 0.2, 0.1, 0.1]


def test_momentum():
    walk, rule, path = Walk(at_centre(Linf(0.1)), CENTRE), halving_steps(100), []
    for walk.step, sign in enumerate([1.0, -1.0]):
        walk.loss, walk.gradient = torch.zeros(1), torch.full_like(CENTRE, sign)
        walk.point = rule(walk)
        path.append(walk.point.flatten()[0].item())
    assert path == pytest.approx([0.6, 0.6 + 0.75 * -0.2 + 0.25 * 0.1])


@pytest.mark.parametrize("threat", [Linf(0.02), L2(0.15), L1(0.5)])
def test_all_but_reaches_the_exact_answer_on_a_linear_model(threat):
    network, pixels, labels = linear_task(classes=4)
    problem = Problem.of(pixels, labels, threat)
    points = Apgd(loss="dlr", targets=3).perturb(Classifier(network), problem)
    assert threat.contains(pixels, points).all()
    exact = exactly_robust(network, pixels, labels, threat)
    assert 10 < exact <= (network(points).argmax(1) == labels).sum() <= exact + 3 < 86
