"""Randomized smoothing, and the attacks that are aimed at detectors."""

from dataclasses import replace

import pytest
import torch
from guarding import DATA, context_of, victim
from toys import CENTRE, at_centre, model_a

import stockade
from stockade import L2, InputError, Linf
from stockade.attacks.against_detectors import BoundaryBisection, LogitMatching, bisect
from stockade.commands.certification import noise_seed
from stockade.core.classifier import Classifier
from stockade.core.problem import Problem
from stockade.guards.smoothing import RandomizedSmoothing

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")


def test_the_radius_is_from_the_one_sided_bound():
    method = RandomizedSmoothing(sigma=1)
    assert [method.radius(count) for count in (1000, 990, 520, 0)] == pytest.approx([2.4633, 1.9780, -1, -1], abs=1e-4)
    assert replace(method, samples=100_000).radius(100_000) == pytest.approx(3.8115, abs=1e-4)


def test_a_linear_model_is_certified_nearly_to_its_true_distance():
    report = stockade.certify(
        model_a(), (CENTRE, torch.tensor([0])), L2(0.08), method="randomized-smoothing:samples=10000"
    )
    assert 0.08 <= report.radii[0] < 0.1
    assert "Proved accuracy" in report.to_html()


def test_the_votes_equal_a_plain_loops_on_the_same_noise():
    method, data = RandomizedSmoothing(sigma=1, votes=20, samples=300), (DATA[0][:12], DATA[1][:12])
    expected = []
    for index, (image, label) in enumerate(zip(*data, strict=True)):
        generator = torch.Generator().manual_seed(noise_seed(3, index))
        first, second = (victim()(torch.cat([*method.copies(image, n, generator)])).argmax(1) for n in (20, 300))
        radius = method.radius(int((second == label).sum()))
        expected.append(radius if first.bincount().argmax() == label and radius >= 0 else None)
    assert stockade.certify(victim(), data, L2(0.3), method=method, seed=3).radii == expected
    assert len(set(expected)) > 6


def test_the_guard_abstains_where_the_vote_is_close():
    on_the_boundary = CENTRE + torch.tensor([-0.06, 0.08, 0, 0]).view(2, 2)
    scores = RandomizedSmoothing(sigma=0.02).score(torch.cat([CENTRE, on_the_boundary]), context_of(model_a()))
    assert (scores > 0).tolist() == [False, True]


def test_noise_in_training_carries_to_the_certificate_and_the_guard():
    options = {"addons": ["gaussian-noise:sigma=0.5"], "epochs": 4, "batch_size": 32, "schedule": "triangle"}
    model = stockade.train("small-cnn-8", DATA, L2(0.5), **options).model
    guarded = stockade.guard(model, DATA, method="randomized-smoothing:votes=20", audited=0).model
    proofs = [stockade.certify(one, DATA, L2(0.5), first=30) for one in (model, guarded)]
    assert proofs[0].radii == proofs[1].radii
    assert "sigma=0.5" in proofs[0].settings["method"]
    assert proofs[0].certified_correct >= 15
    with pytest.raises(InputError, match=r"no radius above 1\.23"):
        stockade.certify(model, DATA, L2(1.3))
    with pytest.raises(InputError, match="clip the noise"):
        stockade.train("small-cnn-8", DATA, L2(0.5), method="pgd-at", **options)


def test_logit_matching_stops_at_the_guides_logits():
    model, method = Classifier(model_a()), LogitMatching(noise=0)
    points = method.towards(model, at_centre(Linf(0.15)), torch.tensor([[-0.2, 0]]))
    assert model(points)[0, 0].item() == pytest.approx(-0.2, abs=0.03)
    logits, labels = torch.tensor([[2.0, 0], [0, 9], [0, 1], [3, 2]]), torch.tensor([0, 1, 1, 1])
    assert method.guides(logits, Problem.of(logits, labels, Linf(0.1))).tolist() == [[0, 1], [2, 0], [2, 0], [2, 0]]


def test_bisection_ends_where_its_test_begins_to_pass():
    model, problem, far = (
        Classifier(model_a()),
        at_centre(Linf(0.1)),
        torch.tensor([0.4, 0.6, 0.5, 0.5]).view(1, 1, 2, 2),
    )
    near = BoundaryBisection(noise=0).back_from(model, problem, far)
    assert near.solved
    assert problem.distance(near.point).item() == pytest.approx(0.1 * 5 / 7, abs=1e-5)
    deeper = bisect(problem, far, lambda points: model(points)[:, 0] <= -0.1, 20)
    assert problem.distance(deeper).item() == pytest.approx(0.1 * 6 / 7, abs=1e-5)
    wary = replace(model, rejects=lambda points: model(points)[:, 0] > -0.05)
    assert -0.1 < model(BoundaryBisection(noise=0).perturb(wary, problem))[0, 0] <= -0.05
    assert not BoundaryBisection().back_from(model, problem, CENTRE).solved
