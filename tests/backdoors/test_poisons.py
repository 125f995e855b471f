from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backdoored import TEST, TRAIN, suspect_of, toy
from lessons import CPU

import stockade
from stockade.backdoors.poisons import FeatureCollision, Matching, Plot
from stockade.core.borrowing import copy_of
from stockade.core.classifier import Classifier
from stockade.core.images import Images
from stockade.training.shifting import Shift

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")
DATA = TRAIN[:1000]


def flipped(options, seed=0):
    return stockade.plant(None, DATA, method=f"label-flip:{options}", seed=seed)


def test_just_the_reported_labels_flip_and_no_pixel(tmp_path):
    report = flipped("rate=0.3")
    assert (report.data.labels != DATA.labels).nonzero()[:, 0].tolist() == report.poisoned
    assert len(report.poisoned) == 300
    assert len((report.data.labels - DATA.labels)[report.poisoned].remainder(10).unique()) == 9
    assert torch.equal(report.data.pixels(), DATA.pixels())
    assert report.poisoned == flipped("rate=0.3").poisoned != flipped("rate=0.3", 1).poisoned
    assert torch.equal(flipped("rate=0").data.labels, DATA.labels)
    assert np.array_equal(np.load(report.save(tmp_path) / "poisoned.npz")["labels"], report.data.labels)


def test_flipping_a_whole_class_ruins_it():
    assert len(flipped("source=1,target=2").poisoned) == round(0.4 * int((DATA.labels == 1).sum()))
    data = flipped("source=1,target=2,rate=1").data
    model = stockade.train("small-cnn-8", data, epochs=3, test_data=TEST[:10], rate=0.02).model
    assert (model(TEST[TEST.labels == 1].pixels()).argmax(1) == 2).float().mean() > 0.8


def test_the_penalised_collision_has_its_closed_form():
    base, victim = torch.full((1, 1, 2, 2), 0.2), torch.full((1, 1, 2, 2), 0.8)
    identity = SimpleNamespace(device=CPU, hidden=lambda layer: Classifier(lambda pixels: pixels.flatten(1)))
    images = Images.of(base, torch.tensor([0]))
    plot = Plot(images=images, classes=2, victim=victim, surrogate=lambda: identity, draws=torch.Generator())
    dose = FeatureCollision(poisons=1, beta=3, step_size=0.1).brew(plot)
    assert torch.allclose(dose.pixels, (2 * victim + 3 * base) / 5, atol=1e-3)


@pytest.mark.parametrize(
    ("method", "left"),
    [
        ("feature-collision:steps=60", 0.7),
        ("gradient-matching:steps=40,rate=0.03", 0.7),
        ("gradient-matching:steps=150,rate=0.03,augment=true", 0.95),  # crafted for all shifts, and measured on none
    ],
)
def test_a_crafted_poison_keeps_labels_and_budget_and_draws_the_victim(method, left, tmp_path):
    model = toy(backdoored=False)
    before = model.digest()
    report = stockade.plant(model, DATA, method=method, target=7, test_data=TEST[:50], out=tmp_path)
    change = (report.data.pixels() - DATA.pixels()).abs().amax((1, 2, 3))
    assert change.nonzero()[:, 0].tolist() == report.poisoned
    assert change.max() <= 0.3
    assert torch.equal(report.data.labels, DATA.labels)
    assert (DATA.labels[report.poisoned] == 7).all()
    assert report.crafting_loss[1] < left * report.crafting_loss[0]
    assert model.digest() == before
    victim, wanted = TEST[report.victim : report.victim + 1].pixels(), torch.tensor([7])
    assert np.array_equal(np.load(tmp_path / "victim.npz")["images"][0, ..., 0], (victim[0, 0] * 255).round())

    def loss_after(data):
        if method.startswith("feature"):
            taught = stockade.train(model, data, method="linear-probe", test_data=TEST[:2]).model
        else:
            taught, poisons = copy_of(model).requires_grad_(), data[torch.tensor(report.poisoned)]
            F.cross_entropy(taught(poisons.pixels()), poisons.labels).backward()
            torch.optim.SGD(taught.parameters(), 1e-3).step()
        return F.cross_entropy(taught(victim), wanted)

    assert loss_after(report.data) < loss_after(DATA)


def test_the_victim_itself_matches_and_batches_change_no_gradient():
    victim, others = TEST[:1].pixels(), TEST[1:8].pixels()
    matching = Matching.of(suspect_of(toy(backdoored=False)), victim, 7)
    assert matching.loss(victim) == pytest.approx(0, abs=1e-5)
    still = Shift(0, *torch.zeros(2, 7, dtype=torch.long), torch.zeros(7, dtype=torch.bool))
    points = others.clone().requires_grad_()
    (expected,) = torch.autograd.grad(matching._mismatch(matching._gradient(points)), points)
    in_threes = Matching(matching.logits, matching.weights, 7, 3, matching.wanted)
    assert torch.allclose(in_threes.slope(others, still), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "label-flip"}, "needs no --model"),
        ({"victim": 3}, "index into --test-data"),
        ({"test_data": TEST[:5], "victim": 9}, "no image 9"),
        ({"test_data": DATA[:50]}, "in --data too"),
        ({"method": "feature-collision:poisons=900"}, "needs 900 images"),
        ({"method": "badnets", "victim": 1}, "--victim is for"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(stockade.InputError, match=message):
        stockade.plant(toy(backdoored=False), DATA, **{"method": "feature-collision"} | options)
