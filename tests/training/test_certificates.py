import pytest
import torch
import torch.nn.functional as F
from lessons import batch_of, loss_of, shaded_images, toy
from torch import nn
from toys import Calls, exactly_robust, labelled_by, linear_task, small_cnn

import stockade
from stockade import InputError, Linf, zoo
from stockade.core.intervals import least_margins
from stockade.core.model import Card, Model
from stockade.training.objectives.ibp import Ibp

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")


@pytest.mark.parametrize("shared", [0.0, 7.0])
def test_the_toy_bound_is_exact_whatever_the_rows_share(shared):
    model, batch = toy()
    model[1].weight.data += shared
    assert least_margins(model, batch.clean, batch.labels, 0.1)[0].tolist() == pytest.approx([0.1, 0], abs=1e-5)
    assert loss_of(Ibp(overshoot=1), model, batch) == pytest.approx(0.578706, abs=1e-5)
    assert loss_of(Ibp(), model, toy(done=0.02)[1]) == pytest.approx(0.513015, abs=1e-5)
    assert [Ibp().holds(model, toy(eps)[1]).item() for eps in (0.13, 0.14)] == [True, False]


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)], ids=repr)
def test_on_a_linear_model_the_certificate_is_the_exact_answer(ending):
    model, *data = linear_task()
    report = stockade.certify(nn.Sequential(model, ending), data, Linf(0.02), min_robust=0.99)
    assert 0 < report.certified_correct == exactly_robust(model, *data, Linf(0.02)) < 96
    assert (len(report.certified), report.passed) == (report.certified_correct, False)
    assert "at least" in report.to_html()


def functional(layers, pixels):
    features = F.max_pool2d(F.leaky_relu(layers[0](1 - 2 * pixels)), 2)
    features += layers[1](features.clone()).tanh()
    features = torch.cat([features, features * -0.5], 1)
    return layers[2](F.dropout(F.avg_pool2d(features, features.size(3)).view(len(pixels), -1), training=False))


@pytest.mark.parametrize("name", ["small", "resnet20", "wrn-10-1", "functional"])
def test_no_point_falls_below_its_bound(name):
    torch.manual_seed(0)
    if name == "functional":
        network = Calls(nn.ModuleList([nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1), nn.Linear(8, 5)]), functional)
    else:
        network = small_cnn() if name == "small" else zoo.build(name, channels=3, size=(8, 8), classes=5)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.weight)
    model = Model(network.eval(), Card(mean=(0.5,), std=(0.25,)))
    pixels, labels = labelled_by(model, 8)

    def margins(points):
        logits = model(points)
        return logits.gather(1, labels[:, None]) - logits

    assert torch.allclose(least_margins(model, pixels, labels, 0), margins(pixels), atol=1e-4)
    bounds = least_margins(model, pixels, labels, 0.002)
    for rival in range(5):
        points = pixels.clone().requires_grad_()
        worst = (pixels - 0.002 * torch.autograd.grad(margins(points)[:, rival].sum(), points)[0].sign()).clamp(0, 1)
        assert (margins(worst) >= bounds - 1e-5).all()


def aliased(network, pixels):
    flat = pixels.flatten(1)
    pixels *= 2
    return network[1](flat)


@pytest.mark.parametrize(
    "function",
    [
        lambda network, x: network(F.silu(x)),
        lambda network, x: network(F.gelu(x)),
        lambda network, x: network(x * x),
        lambda network, x: network(1 / (1 + x)),
        lambda network, x: network(F.leaky_relu(x - 0.5, -1.0)),
        lambda network, x: network(x if x.mean() > 0 else -x),
        lambda network, x: network(torch.from_numpy(x.detach().numpy())),
        lambda network, x: network(x).softmax(1) * torch.arange(10),
        lambda network, x: network(x + torch.randn_like(x)),
        aliased,
    ],
)
def test_what_has_no_sound_bound_is_refused(function):
    model, *data = linear_task()
    with pytest.raises(InputError, match=r"nterval bounds|is random"):
        stockade.certify(Calls(model, function), data, Linf(0.01))


def test_training_with_ibp_gives_proofs_that_an_audit_cannot_break():
    data, threat = shaded_images(400), Linf(0.03)
    models = [
        stockade.train("small-cnn-8", data, threat, method=name, epochs=15, batch_size=32, rate=0.01).model
        for name in ("ibp", "standard")
    ]
    proved, ordinary = (stockade.certify(model, data, threat) for model in models)
    assert proved.certified_accuracy > 0.8 > 0.1 > ordinary.certified_accuracy
    assert "Little was proved" in ordinary.warnings[0]
    harder = Linf(0.1)
    broken = stockade.audit(models[0], data, harder).adversarial_indices.tolist()
    assert not set(broken) & set(stockade.certify(models[0], data, harder).certified)


def test_in_training_the_bounds_use_the_clean_batchs_statistics():
    pixels, labels = shaded_images(16)
    batch, losses = batch_of(pixels, labels, Linf(1e-7)), []
    for objective in (Ibp(kappa=0), Ibp(kappa=1)):
        model = small_cnn().train()
        model[1].momentum = 0.1
        losses.append(loss_of(objective, model, batch))
    assert losses[0] == pytest.approx(losses[1], abs=1e-2)
