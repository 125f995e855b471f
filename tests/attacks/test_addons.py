import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import CENTRE, Calls, at_centre, model_a

from stockade.attacks.addons import Bpda, Eot
from stockade.attacks.pgd import Bim, Fgsm
from stockade.attacks.unmasking import Approximated, Softening, straight_through
from stockade.core.classifier import Classifier
from stockade.core.threats import Linf


def first_logit(model, point):
    slope = model.slope(point, lambda logits, _: logits[:, 0])
    return slope.loss.item(), slope.gradient.flatten()[0].item()


def test_bpda_runs_the_true_stage_forward_and_the_stand_in_backward():
    def rounded(x):
        return (x * 10).round() / 10

    point = torch.full((1, 1), 0.33)
    for model in (
        straight_through(Classifier(lambda x: rounded(x) ** 2)),
        straight_through(Classifier(lambda x: ((x * 10).round_() / 10) ** 2)),
        Classifier(lambda x: Approximated(rounded)(x) ** 2),
    ):
        assert first_logit(model, point) == pytest.approx((0.09, 0.6))
    assert first_logit(Classifier(Approximated(rounded, lambda x: 3 * x)), point) == pytest.approx((0.3, 3))


@pytest.mark.parametrize("stage", [lambda x: (x * 255).round() / 255, lambda x: (x * 255).byte() / 255])
def test_bpda_gets_an_attack_past_quantisation(stage):
    network, problem = Calls(model_a(), lambda network, x: network(stage(x))), at_centre(Linf(0.1))
    model = Classifier(network)
    assert torch.equal(Bim().perturb(model, problem), CENTRE)
    assert network(Bim().perturb(Bpda().wrap(model, problem), problem)).argmax() == 1


def test_eot_averages_gradients_before_taking_the_sign():
    def network(x):
        gain = x.flatten(1)[:, 0] * (9 if torch.rand(()) < 0.2 else -1)
        return torch.stack([0 * gain, gain - gain.detach()], 1)

    torch.manual_seed(0)
    problem = at_centre(Linf(0.1))
    model = Eot(draws=2000).wrap(Classifier(network, random=True), problem)
    assert Fgsm().perturb(model, problem).flatten()[0].item() == pytest.approx(0.6)
    assert model.passes.backward == 2000
    assert Eot().wrap(Classifier(model_a()), problem).draws == 1


@pytest.mark.parametrize(
    ("activation", "leak"),
    [(nn.ReLU(), 0), (nn.ReLU(inplace=True), 0), (torch.relu_, 0), (lambda x: F.leaky_relu(x, 0.2), 0.2)],
)
def test_softening_keeps_the_values_and_gives_dead_units_a_slope(activation, leak):
    model = Softening(0.5).applied_to(Classifier(activation))
    expected = leak + (1 - leak) * torch.tensor(-1.0).sigmoid().item()  # -1 over half the mean size of 2
    assert first_logit(model, torch.tensor([[-1.0, 3.0]])) == pytest.approx((-leak, expected))
