import math

import pytest
import torch
import torch.nn.functional as F
from backdoored import TEST, TRAIN, toy
from sklearn.linear_model import LogisticRegression

import stockade
from stockade.privacy import convex, secret
from stockade.privacy.convex import (
    ConvexDpSgd,
    ObjectivePerturbation,
    OutputPerturbation,
    mean_gradient,
    targets_of,
    within_unit_ball,
)

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")
METHODS = ["output-perturbation", "objective-perturbation", "convex-dp-sgd"]


def task(count=1000, classes=2, seed=0):
    draws = torch.Generator().manual_seed(seed)
    rows = torch.randn(count, 10, generator=draws, dtype=torch.float64)
    return within_unit_ball(50 * rows), targets_of(rows[:, :classes].argmax(1), classes)


def test_output_noise_has_the_length_that_the_sensitivity_asks(monkeypatch):
    weights, sensitivity = OutputPerturbation().exact(*task())
    assert sensitivity == pytest.approx(0.2, abs=1e-5)
    oracle = LogisticRegression(alpha=1000 * 0.01, fit_intercept=False, tol=1e-10).fit(task()[0], task()[1][:, 0])
    assert torch.allclose(weights, torch.tensor(oracle.coef_), atol=1e-5)
    monkeypatch.setattr(OutputPerturbation, "exact", lambda *_: (weights, sensitivity))
    lengths = torch.stack([(OutputPerturbation().solve(None, None) - weights).norm() for _ in range(10_000)])
    assert [lengths.mean(), lengths.var()] == pytest.approx([2, 10 * 0.2**2], rel=0.05)


@pytest.mark.parametrize("classes", [2, 4])
def test_no_replaced_row_moves_the_weights_beyond_the_sensitivity(classes):
    (rows, targets), method = task(50, classes), OutputPerturbation(decay=0.1)
    weights, sensitivity = method.exact(rows, targets)
    moves = []
    for at in range(50):
        changed = rows.clone()
        changed[at] = -changed[at]
        moves.append((method.exact(changed, targets)[0] - weights).norm())
    assert sensitivity / 5 < max(moves) <= sensitivity


def test_objective_perturbations_constants():
    assert ObjectivePerturbation().corrected(1, 1000) == pytest.approx((0.950615, 0), abs=1e-6)
    assert ObjectivePerturbation(decay=0.001).corrected(1, 100) == pytest.approx((0.5, 0.007802), abs=1e-6)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_solution_balances_the_drawn_term(classes, monkeypatch):
    drawn, radial = [], secret.radial
    monkeypatch.setattr(secret, "radial", lambda *given: drawn.append((given, radial(*given))) or drawn[-1][1])
    (rows, targets), method = task(100, classes), ObjectivePerturbation(decay=0.001)
    weights = method.solve(rows, targets).requires_grad_()
    left, further = method.corrected(1 / targets.shape[1], 100)
    loss = F.binary_cross_entropy_with_logits(rows @ weights.T, targets, reduction="sum") / 100
    (slope,) = torch.autograd.grad(loss + (0.001 + further) * weights.square().sum() / 2, weights)
    assert torch.allclose(-100 * slope, torch.stack([tilt for _, tilt in drawn]), atol=1e-6)
    assert [given for given, _ in drawn] == [(10, 2 / left)] * targets.shape[1]


def test_a_solver_that_falls_short_releases_nothing():
    with pytest.raises(stockade.InputError, match="nothing is released"):
        convex.minimiser(lambda weights: (weights - 1).sign(), torch.zeros(1), 0.1, 1e-10)


@pytest.mark.parametrize("passes", [1, 2])
def test_a_step_of_convex_sgd_has_the_known_noise(passes, monkeypatch):
    rows, targets, method = torch.zeros(10, 5).double(), torch.ones(10, 1), ConvexDpSgd(batch=10, decay=1e-6)
    if passes == 1:
        lengths = torch.stack([method.solve(rows, targets).norm() for _ in range(5000)])
        assert lengths.mean() == pytest.approx(1, rel=0.02)
    scales = []
    monkeypatch.setattr(secret, "radial", lambda count, scale: scales.append(scale) or torch.zeros(count))
    ConvexDpSgd(batch=10, passes=passes).solve(rows, torch.eye(10).double())
    assert scales == pytest.approx([2 * math.sqrt(2) * passes] * passes)


def test_convex_sgd_uses_each_row_once_and_is_otherwise_plain(monkeypatch):
    (rows, targets), seen = task(35), []
    monkeypatch.setattr(secret, "radial", lambda count, scale: torch.zeros(count))
    monkeypatch.setattr(convex, "mean_gradient", lambda *given: seen.append(given[1:]) or mean_gradient(*given))
    found, weights = ConvexDpSgd(batch=10).solve(rows, targets), torch.zeros(1, 10).double()
    assert len(torch.cat([batch for batch, _ in seen]).unique(dim=0)) == 10 * len(seen) == 30
    for step, (batch, wanted) in enumerate(seen, 1):
        loss = F.binary_cross_entropy_with_logits(batch @ weights.requires_grad_().T, wanted)
        weights = (weights - (torch.autograd.grad(loss, weights)[0] + 1e-4 * weights) / step**0.5).detach()
    assert torch.allclose(found, weights)


@pytest.mark.parametrize("encoder", [False, True])
@pytest.mark.parametrize("name", METHODS)
def test_each_learns_real_images_from_rows_in_the_unit_ball(name, encoder, tmp_path, monkeypatch):
    def shoes(images):
        return images.pixels(), torch.isin(images.labels, torch.tensor([5, 7, 9])).long()

    kind, norms = stockade.core.catalogue.method_class(name), []
    solve = kind.solve
    monkeypatch.setattr(kind, "solve", lambda *given: norms.append(given[1].norm(dim=1).max()) or solve(*given))
    options = {
        "method": f"{name}:epsilon=5,decay=0.003" + ",batch=100,rate=10" * (name == "convex-dp-sgd"),
        "out": tmp_path,
    }
    start = toy(backdoored=False) if encoder else None
    report = stockade.train(start, shoes(TRAIN), test_data=shoes(TEST), **options)
    assert (report.epsilon, report.delta, report.privacy["neighbours"]) == (5, 0, "replace one image")
    assert report.audit.clean_accuracy > 0.85
    opened = stockade.load(start.network, weights=tmp_path / "model") if encoder else stockade.load(tmp_path / "model")
    assert opened.digest() == report.model.digest()
    assert stockade.train(start, shoes(TRAIN), resume=True, **options).model.digest() == opened.digest()
    assert norms == pytest.approx([1], abs=1e-12)
