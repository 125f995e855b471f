"""On a linear model the robust accuracy has a formula, and no disguise may make the audit report more."""

import numpy as np
import pytest
import torch
from torch import nn
from toys import Calls, exact_margins, exactly_robust, linear, linear_task

import stockade
from stockade import L1, L2, Linf

THREATS = [Linf(5 / 255), L2(0.15), L1(0.5)]
QUICK = "adaptive:queries=1500"


def found(report):
    return {check["name"] for check in report.checks if check["found"]}


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("classes", [2, 3, 10])
def test_the_audit_is_exact(threat, classes):
    model, pixels, labels = linear_task(classes, count=400)
    report = stockade.audit(model, (pixels, labels), threat)
    breakable = exact_margins(model, pixels, labels, threat) > 0
    assert 20 < breakable.sum() < 380
    assert report.adversarial_indices.tolist() == breakable.nonzero().flatten().tolist()
    assert (report.images, report.clean_correct, report.robust_correct) == (400, 400, 400 - breakable.sum())
    assert found(report) <= {"Few classes", "Rugged loss"}


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_autoattack_is_exact_and_unpruned(threat):
    model, pixels, labels = linear_task(count=12)
    report = stockade.audit(model, (pixels, labels), threat, method="autoattack")
    assert report.robust_correct == exactly_robust(model, pixels, labels, threat) > 0
    assert report.comparable_with_robustbench
    assert [stage["name"].split()[0] for stage in report.tried] == ["APGD", "APGD", "FAB", "Gradient-free"]
    assert report.backward_passes >= 1900 * report.robust_correct
    assert report.forward_passes - report.backward_passes >= 5000 * report.robust_correct


def test_the_curve_is_exact_and_reuses_work():
    model, *data = linear_task(count=300)
    threats = [Linf(levels / 255) for levels in (4, 0, 8, 2)]
    report = stockade.audit(model, data, threats)
    ordered = sorted(threats, key=lambda threat: threat.eps)
    assert [point["eps"] for point in report.curve] == [threat.eps for threat in ordered]
    assert [point["robust_correct"] for point in report.curve] == [exactly_robust(model, *data, t) for t in ordered]
    assert (report.eps, report.robust_correct) == (8 / 255, report.curve[-1]["robust_correct"])
    assert report.backward_passes < sum(stockade.audit(model, data, threat).backward_passes for threat in threats)
    assert not report.comparable_with_robustbench


def test_cost_does_not_grow_with_the_class_count():
    costs = []
    for classes in (10, 1000):
        model, *data = linear_task(classes, count=200)
        report = stockade.audit(model, data, Linf(2 / 255))
        assert report.robust_correct == exactly_robust(model, *data, Linf(2 / 255))
        costs.append(report.backward_passes)
    assert costs[1] < 1.5 * costs[0]


def test_many_windows_give_one_result():
    model, pixels, labels = linear_task(count=2500)
    report = stockade.audit(model, (pixels, labels), THREATS[0])
    assert report.robust_correct == exactly_robust(model, pixels, labels, THREATS[0])
    assert THREATS[0].contains(pixels[report.adversarial_indices], report.adversarial_images).all()
    assert sum(row["robust_correct"] for row in report.per_class) == report.robust_correct


def to_levels(x):
    return (x * 255).round() / 255


def through_numpy(x):
    return torch.from_numpy(np.round(x.numpy() * 255) / 255)


def shattered(x):
    return x + 1e-7 * torch.sin(1e9 * x)


def staircase(x):
    below = (x * 255).detach().floor()
    return (below + (60 * (x * 255 - below - 0.5)).sigmoid()) / 255


def quantised_inside(net, x):
    terms = x.flatten(1)[:, None] * net[1].weight
    return terms[..., :20].sum(2) + ((terms[..., 20:] * 1e5).int() / 1e5).sum(2) + net[1].bias


MASKED = {"Masked gradients"}
DISGUISES = {
    "logits times 1000": (lambda net, x: net(x) * 1000, set()),
    "logits over 1000": (lambda net, x: net(x) / 1000, set()),
    "softmax": (lambda net, x: net(x).softmax(1), {"Squashed outputs"}),
    "saturated softmax": (lambda net, x: (net(x) * 1000).softmax(1), {"Squashed outputs"}),
    "log of a saturated softmax": (lambda net, x: (net(x) * 1000).softmax(1).log(), {"Squashed outputs"}),
    "log-softmax": (lambda net, x: (net(x) * 1000).log_softmax(1), {"Squashed outputs"}),
    "softmax by hand": (lambda net, x: net(x).exp() / net(x).exp().sum(1, keepdim=True), {"Squashed outputs"}),
    "sigmoids": (lambda net, x: (net(x) / 2).sigmoid(), {"Squashed outputs"}),
    "rounded input": (lambda net, x: net(to_levels(x)), MASKED),
    "rounded logits": (lambda net, x: (net(x) * 1e4).round(), MASKED),
    "integer input": (lambda net, x: net((x * 255 + 0.5).byte() / 255), MASKED),
    "numpy input": (lambda net, x: net(through_numpy(x)), {"Masked gradients", "No gradients"}),
    "no_grad inside": (torch.no_grad()(lambda net, x: net(x)), MASKED),
    "shattered gradients": (lambda net, x: net(shattered(x)), MASKED),
    "NaN gradients": (lambda net, x: net(x + (x - x).sqrt()), MASKED),
    "reversed gradients": (lambda net, x: net(2 * x.detach() - x), MASKED),
    "half detached": (lambda net, x: net[1](torch.cat([x.flatten(1)[:, :20], x.flatten(1)[:, 20:].data], 1)), MASKED),
    "half integers": (lambda net, x: quantised_inside(net, x), MASKED),
    "steep staircase": (lambda net, x: net(staircase(x)), set()),
    "one-hot": (lambda net, x: torch.eye(10)[net(x).argmax(1)], {"Squashed outputs"}),
    "a class ruled out": (lambda net, x: nn.functional.pad(net(x), (0, 1), value=-torch.inf), set()),
    "in-place input": (lambda net, x: net(x.sub_(0.5).add_(0.5)), set()),
}


@pytest.mark.parametrize("name", DISGUISES)
def test_no_disguise_looks_more_robust(name):
    (function, signs), (model, *data) = DISGUISES[name], linear_task()
    report = stockade.audit(Calls(model, function), data, THREATS[0], method=QUICK)
    assert report.clean_correct == 96
    assert report.robust_correct == exactly_robust(model, *data, THREATS[0])
    assert signs <= found(report) <= signs | {"Rugged loss", "Zero or useless gradients"}


class BlackBox(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.weights, self.bias = (tensor.detach().numpy() for tensor in model[1].parameters())

    def forward(self, x):
        return torch.from_numpy(x.detach().flatten(1).numpy() @ self.weights.T + self.bias)


def test_a_model_with_no_gradients_at_all_is_attacked_without_them():
    model, *data = linear_task(classes=2, count=48)
    with pytest.warns(stockade.StockadeWarning, match="may be too high"):
        report = stockade.audit(BlackBox(model), data, THREATS[0])
    assert report.robust_correct == exactly_robust(model, *data, THREATS[0])
    assert {"Masked gradients", "Zero or useless gradients"} <= found(report)
    assert "Transfer from another model" in [stage["name"] for stage in report.tried]


def test_transfer_breaks_a_model_that_gives_only_its_label():
    model, *data = linear_task(classes=2)
    labels_only = Calls(BlackBox(model), lambda net, x: 5.0 * torch.eye(2)[net(x).numpy().argmax(1)])
    with pytest.warns(stockade.StockadeWarning, match="passes no gate"):
        report = stockade.audit(
            labels_only, data, THREATS[0], method="adaptive:queries=20", transfer_from=[model], min_robust=0
        )
    assert report.robust_correct == exactly_robust(model, *data, THREATS[0])
    assert report.passed is False


def test_a_path_that_is_missing_from_the_gradient_is_noticed():
    model, *data = linear_task(classes=2, count=48)
    half = torch.arange(90) % 2
    seen, hidden = linear(model[1].weight * half, model[1].bias), BlackBox(linear(model[1].weight * (1 - half), [0, 0]))
    partly = Calls(seen, lambda net, x: net(x) + hidden(x))
    with pytest.warns(stockade.StockadeWarning, match="may be too high"):
        report = stockade.audit(partly, data, THREATS[0])
    assert report.robust_correct == exactly_robust(model, *data, THREATS[0])


def test_gradients_that_are_dead_on_some_images_only():
    model, pixels, labels = linear_task(classes=2)

    def sometimes(net, x):
        return torch.where(x.flatten(1)[:, :1] > 0.8, BlackBox(net)(x), net(x))

    with pytest.warns(stockade.StockadeWarning, match="may be too high"):
        report = stockade.audit(Calls(model, sometimes), (pixels, labels), THREATS[0])
    assert report.robust_correct == exactly_robust(model, pixels, labels, THREATS[0])
    assert "Zero or useless gradients" in found(report)


def test_pruning_follows_the_evidence():
    """Class 2 is far behind and its unit is off, so the first gradients say that nothing is near. Yet all can fall."""
    model = nn.Sequential(*linear(torch.ones(1, 16), [-8.4]), nn.ReLU(), linear([[0], [0], [100]], [0, -9, -50])[1])
    pixels = 0.5 + 0.001 * torch.randn(200, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    leaky = Calls(model, lambda net, x: net(x) + x.flatten(1)[:, :3])
    assert stockade.audit(leaky, (pixels, torch.zeros(200).long()), Linf(0.1)).robust_correct == 0


@pytest.mark.parametrize("noise", [torch.randn_like, lambda x: torch.tensor(np.random.randn(*x.shape)).float()])
def test_a_random_model_is_judged_by_fresh_draws(noise):
    model, pixels, labels = linear_task(classes=2, count=64)
    threat, noisy = Linf(8 / 255), Calls(model, lambda net, x: net(x + 0.03 * noise(x)))
    report = stockade.audit(noisy, (pixels, labels), threat)
    assert "Randomness" in found(report)

    # The chance of a wrong answer at the worst point is known, and the verdict may differ only near one half.
    spread = 0.03 * (model[1].weight[0] - model[1].weight[1]).norm()
    wrong = torch.special.ndtr(exact_margins(model, pixels, labels, threat) / spread).detach()
    assert not report.tally.robust()[wrong > 0.85].any()
    assert report.tally.robust()[wrong < 0.15].all()
    assert min((wrong > 0.85).sum(), (wrong < 0.15).sum()) >= 8
    assert report.mean_robust_accuracy == pytest.approx(1 - wrong.mean().item(), abs=0.07)


def test_a_class_that_is_ruled_out_does_not_hide_randomness():
    model, *data = linear_task(count=1)
    padded = Calls(model, lambda net, x: nn.functional.pad(net(x + torch.randn_like(x) / 99), (0, 1), value=-1e9))
    assert "Randomness" in found(stockade.audit(padded, data, Linf(0)))


def test_rare_randomness_is_noticed():
    model, *data = linear_task(count=4)
    seldom = Calls(model, lambda net, x: net(x.flip(3) if torch.rand(()) < 0.15 else x))
    assert all("Randomness" in found(stockade.audit(seldom, data, Linf(0), seed=seed)) for seed in range(5))
