import functools
import json

import numpy as np
import pytest
import torch
from backdoored import TEST, TRAIN
from lessons import noise_images, shaded_images
from sklearn.metrics import roc_auc_score
from torch import nn

import stockade
from stockade.cli import main
from stockade.commands.retraining import as_trained
from stockade.core.images import Images
from stockade.privacy import secret
from stockade.privacy.canaries import least_epsilon
from stockade.privacy.membership import Lira
from stockade.privacy.roc import Roc
from stockade.reports.examples import write_set
from stockade.training.objectives.one_step import Standard

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")
NOISE = Images.of(*noise_images(600, 5))
MEMORISING = {"epochs": 25, "optimiser": "adam", "rate": 0.02, "weight_decay": 0, "augment": False, "mean": 0.5}


@functools.cache
def memoriser():
    return stockade.train("mlp", NOISE[:95], test_data=NOISE[590:], **MEMORISING).model


def roc(members, others):
    return Roc(np.array(members, dtype=float), np.array(others, dtype=float))


def test_the_auc_of_known_scores_and_of_ties():
    assert roc([-0.1, -0.2, -0.6], [-0.3, -0.7, -0.9]).auc == pytest.approx(8 / 9)
    tied = roc([1] * 2000, [1] * 2000)
    assert (tied.auc, tied.at(0.01)["rate"], tied.at(0.001), tied.least_epsilon(0)) == (0.5, 0, None, 0)
    members, others = np.random.default_rng(0).integers([[1], [0]], 9, (2, 50))
    assert roc(members, others).auc == pytest.approx(roc_auc_score([1] * 50 + [0] * 50, [*members, *others]))


def test_rates_and_bounds_of_laplace_noise():
    draws = np.random.default_rng(0)
    found = Roc(draws.laplace(1, size=100_000), draws.laplace(0, size=100_000))
    assert found.at(0.01)["rate"] == pytest.approx(0.01 * np.e, rel=0.1)
    assert 0.9 < found.least_epsilon(0) <= 1
    assert found.least_epsilon(0.2) < 0.6


def test_loss_membership_finds_memorised_labels_and_nothing_in_an_untrained_model():
    report = stockade.leak(memoriser(), NOISE[:95], test_data=NOISE[95:])
    assert min(report.auc, report.details["advantage"] + 0.4) > 0.9
    assert report.epsilon_lower_bound > 1
    torch.manual_seed(0)
    untrained = stockade.leak(nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), TRAIN[:1000], test_data=TEST)
    assert untrained.auc == pytest.approx(0.5, abs=0.04)
    assert untrained.epsilon_lower_bound == 0


def test_images_that_train_held_out_are_no_members(tmp_path):
    seen = set()

    class Noting(Standard):
        def craft(self, model, batch):
            seen.update(batch.clean[:, 0, 0, 0].tolist())
            return batch.clean

    model = stockade.train("mlp", NOISE, method=Noting(), epochs=1, augment=False, seed=3).model
    members, others, _, doubts = as_trained(model, NOISE)
    assert set(members.pixels()[:, 0, 0, 0].tolist()) == seen
    assert (len(others), doubts) == (60, [])
    assert stockade.leak(model, NOISE).others == 60
    assert "may have held some" in stockade.leak(model, NOISE[:300], test_data=NOISE[300:]).warnings[-1]
    with pytest.raises(stockade.InputError, match="not stockade's own"):
        stockade.leak(model, NOISE, method="lira")


def test_liras_scores_of_known_gaussians():
    shadows = torch.tensor([1.0, 3, -1, 1]).view(4, 1, 1).expand(4, 2, 1)
    given = torch.tensor([[2.0], [1]]), shadows, torch.tensor([[True], [True], [False], [False]]).expand(4, 2)
    assert Lira(shadows=4).scores(*given).tolist() == pytest.approx([2, 0])
    assert Lira(shadows=4, offline=True).scores(*given).tolist() == pytest.approx([2, 1])


@pytest.mark.parametrize("offline", [False, True])
def test_lira_sees_through_each_images_own_difficulty(offline):
    torch.manual_seed(0)
    inside = torch.rand(65, 2000).argsort(0) < 32
    margins = (10 * torch.randn(2000) + 2 * inside + torch.randn(65, 2000))[:, :, None]
    scores = Lira(shadows=64, offline=offline).scores(margins[0], margins[1:], inside[1:])
    assert roc_auc_score(inside[0], margins[0]) < 0.6 < 0.88 < roc_auc_score(inside[0], scores)


def test_lira_retrains_by_the_folders_recipe(tmp_path):
    stockade.train("mlp", NOISE[:95], test_data=NOISE[590:], out=tmp_path, **MEMORISING)
    write_set(tmp_path / "in.npz", NOISE[:95])
    write_set(tmp_path / "out.npz", NOISE[95:190])
    files = ["--model", "model", "--data", "in.npz", "--test-data", "out.npz", "--out", "leak"]
    files[1::2] = [str(tmp_path / name) for name in files[1::2]]
    assert main(["leak", "--method", "lira:shadows=4", *files]) == 0
    assert json.loads((tmp_path / "leak/report.json").read_text())["auc"] > 0.9


@pytest.mark.parametrize(
    ("given", "bound"),
    [
        ((100, 100, 75, 0), 0.7022),
        ((100, 100, 75, 1e-4), 0.6995),
        ((1000, 100, 75, 1e-4), 0.6730),
        ((100, 100, 100, 0), 3.4930),
        ((100, 100, 50, 0), 0),
        ((100, 100, 0, 1e-4), 0),
    ],
)
def test_the_canary_bound_of_known_counts(given, bound):
    assert least_epsilon(*given) == pytest.approx(bound, abs=1e-4)


def test_randomised_response_is_seldom_overstated():
    counts = np.random.default_rng(0).binomial(100, np.e / (1 + np.e), 2000)
    above = {count: least_epsilon(100, 100, count, 0) > 1 for count in set(counts)}
    assert 0.01 < np.mean([above[count] for count in counts]) < 0.06


@pytest.mark.parametrize("fault", [None, "no noise", "no clipping"])
def test_the_white_box_audit_exceeds_the_claim_only_for_a_fault(fault, monkeypatch):
    data, others = shaded_images(120), noise_images(30, 3)
    model = stockade.train("mlp", data, method="dp-sgd:epsilon=1", epochs=4, batch_size=30).model
    if fault == "no noise":
        monkeypatch.setattr(secret, "gaussian", lambda count, device: torch.zeros(count, device=device))
    elif fault:
        monkeypatch.setattr("stockade.privacy.canaries.clip_factors", lambda squares, clip: 1)
    report = stockade.leak(model, data, test_data=others, method="canary-audit")
    assert report.claimed_epsilon <= 1
    assert (report.epsilon_lower_bound > 1) == bool(fault) == bool(report.warnings)
    assert "100 guesses" in report.to_html()


def test_the_black_box_audit_finds_a_model_that_memorises():
    report = stockade.leak(memoriser(), NOISE[:95], test_data=NOISE[95:], method="canary-audit:canaries=100,guesses=20")
    assert report.details["access"] == "black-box"
    assert report.epsilon_lower_bound > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_data": None}, "Give --test-data"),
        ({"test_data": NOISE[:100]}, "in --data too"),
        ({"method": "canary-audit"}, "Give canaries=505"),
        ({"method": "canary-audit:access=white-box"}, "from dp-sgd"),
        ({"model": nn.Sequential(nn.Flatten(), nn.Linear(192, 5)), "method": "canary-audit"}, "is unknown"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(stockade.InputError, match=message):
        stockade.leak(**{"model": memoriser(), "data": NOISE[:95], "test_data": NOISE[95:]} | options)


def test_a_class_missing_from_the_test_images_is_a_reason_for_doubt():
    members, others = NOISE[:95], NOISE[200:400]
    assert not stockade.leak(memoriser(), members, test_data=others).warnings
    lacking = stockade.leak(memoriser(), members, test_data=others[others.labels != 0])
    assert "and 0 of" in lacking.warnings[0]
