from dataclasses import replace

import pytest
import torch
from toys import CENTRE, Calls, at_centre, labelled_by, model_a, model_b, small_cnn

from stockade.attacks import losses
from stockade.attacks.ascent import ascend
from stockade.attacks.pgd import Bim, Fgsm, MiFgsm, Pgd
from stockade.core.classifier import Classifier
from stockade.core.problem import Problem
from stockade.core.threats import L1, L2, Linf


def run(attack, network, problem):
    return attack.perturb(Classifier(network), problem)


def test_fgsm_takes_one_exact_step():
    network = model_a()
    model = Classifier(network)
    assert Fgsm().perturb(model, at_centre(Linf(0.1))).flatten().tolist() == pytest.approx([0.4, 0.6, 0.5, 0.5])
    assert (model.passes.forward, model.passes.backward) == (1, 1)
    assert all(weight.grad is None for weight in network.parameters())
    assert network(run(Fgsm(), network, at_centre(Linf(0.07)))).argmax() == 0
    assert run(Fgsm(), network, at_centre(L2(0.1))).flatten().tolist() == pytest.approx([0.44, 0.58, 0.5, 0.5])
    assert run(Fgsm(), network, at_centre(Linf(0.9))).flatten().tolist() == [0, 1, 0.5, 0.5]


def test_one_full_step_of_bim_is_fgsm():
    network = small_cnn()
    problem = Problem.of(*labelled_by(network), Linf(0.05))
    assert torch.equal(
        run(Bim(steps=1, step_size=0.05, stop_early=False), network, problem), run(Fgsm(), network, problem)
    )


def test_bim_projects_around_the_clean_image_and_can_stop_early():
    problem = at_centre(Linf(0.1))
    whole = run(Bim(steps=10, step_size=0.03, stop_early=False), model_a(), problem)
    assert whole.flatten().tolist() == pytest.approx([0.4, 0.6, 0.5, 0.5])
    assert run(Bim(steps=10, step_size=0.03), model_a(), problem).flatten()[0].item() == pytest.approx(0.41)


def test_bim_default_steps_and_least_likely_class():
    model = Classifier(model_a())
    Bim().perturb(model, at_centre(Linf(8 / 255)))
    assert model.passes.backward == 10
    # Aiming at the constant class 3 lowers every other logit, where the plain attack raises class 2's.
    assert run(Bim(least_likely=True), model_b(), at_centre(Linf(0.05))).flatten()[1] < 0.5


def test_mi_fgsm_sums_normalised_gradients():
    slopes = iter([[3.0, 1, 0, 0], [-10.0, 30, 0, 0]])

    def network(x):
        gain = x.flatten(1) @ torch.tensor(next(slopes))
        return torch.stack([0 * gain, gain - gain.detach()], 1)

    assert run(MiFgsm(steps=2), network, at_centre(Linf(0.2))).flatten()[:2].tolist() == pytest.approx([0.7, 0.7])


def test_mi_fgsm_without_momentum_is_bim():
    network = small_cnn()
    problem = Problem.of(*labelled_by(network), Linf(0.05))
    plain = run(Bim(steps=10, step_size=0.005, stop_early=False), network, problem)
    assert torch.equal(run(MiFgsm(decay=0), network, problem), plain)
    assert not torch.equal(run(MiFgsm(), network, problem), plain)


@pytest.mark.parametrize(("threat", "logit"), [(Linf(0.1), -0.2), (L2(0.2), -0.5), (L1(0.2), -0.3)])
def test_pgd_reaches_the_worst_point(threat, logit):
    point = run(Pgd(random_start=False, stop_early=False), model_a(), at_centre(threat))
    assert model_a()(point)[0, 0].item() == pytest.approx(logit, abs=1e-4)


def test_pgd_needs_a_target_to_see_past_the_runner_up():
    attack = Pgd(loss="margin", random_start=False)
    assert model_b()(run(attack, model_b(), at_centre(Linf(0.15)))).argmax() == 0
    assert model_b()(run(replace(attack, loss="ce"), model_b(), at_centre(Linf(0.15), target=2))).argmax() == 2


def test_pgd_starts_at_random_and_restarts_differ():
    starts = []
    network = Calls(model_a(), lambda network, x: starts.append(x.detach().clone()) or network(x))
    run(Pgd(steps=1, restarts=2), network, at_centre(Linf(0.01)))
    assert len(torch.cat([CENTRE, starts[0], starts[2]]).unique(dim=0)) == 3


def test_the_kl_loss_moves_although_its_gradient_vanishes_at_the_image():
    point = run(Pgd(loss="kl", stop_early=False), model_a(), at_centre(Linf(0.05)))
    assert (point - CENTRE).flatten()[:2].abs().tolist() == pytest.approx([0.05, 0.05])
    clean, moved = torch.tensor([[0.0, 0.4]]), torch.tensor([[0.0, 0.1]])
    assert losses.kl_divergence(clean)(moved).item() == pytest.approx(0.010988, abs=1e-6)


def test_a_success_on_the_way_is_kept_and_a_guide_is_not_believed():
    problem, path = at_centre(Linf(0.2)), iter([0.7, 0.5])

    def rule(walk):
        return torch.tensor([0.5, next(path), 0.5, 0.5]).view_as(CENTRE)

    loss = losses.rival_margin(torch.tensor([2]), torch.tensor([0]))  # highest where the attack fails
    found = ascend(Classifier(model_b()), problem, CENTRE, loss, rule, 2, keep="best")
    assert found.solved.all()
    assert found.point.flatten()[1].item() == pytest.approx(0.7)

    liar = Classifier(lambda x: -model_b()(x))
    assert not ascend(Classifier(model_b()), problem, CENTRE, loss, lambda walk: CENTRE, 2, guide=liar).solved.any()
