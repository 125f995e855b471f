import itertools
import json
import time
from dataclasses import replace

import pytest
import torch
from backdoored import TEST, TRAIN, toy
from lessons import CPU, noise_images, shaded_images
from scipy import stats
from torch import nn

import stockade
from stockade.cli import main
from stockade.core.images import Images
from stockade.privacy import secret
from stockade.privacy.accounting import calibrate, spent
from stockade.privacy.clipping import Clipper
from stockade.privacy.dp_sgd import DpSgd
from stockade.privacy.guarantee import claim_of, rounded_up
from stockade.reports.examples import write_set
from stockade.training import loop

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")
DATA = shaded_images(120)
SHORT = {"method": "dp-sgd", "epochs": 4, "batch_size": 30}  # one budget, so that it is worked out once


@pytest.mark.parametrize(
    ("noise", "steps", "rdp", "prv"), [(4, 10_000, 1.035, 0.957), (1, 1000, 2.101, 1.838)], ids=["long", "short"]
)
def test_the_accountants_give_the_known_epsilons(noise, steps, rdp, prv):
    assert [spent(noise, 0.01, steps, 1e-5, kind) for kind in ("rdp", "prv")] == pytest.approx([rdp, prv], abs=2e-3)


@pytest.mark.parametrize(
    ("epsilon", "rate", "steps", "accountant"),
    [(3, 0.25, 16, "prv"), (2, 1, 1, "prv"), (1000, 1, 30, "rdp"), (1e9, 0.5, 2, "rdp"), (0.05, 1e-4, 10**6, "rdp")],
)
def test_calibration_ends_soon_and_never_exceeds_the_target(epsilon, rate, steps, accountant):
    budget = calibrate(epsilon, 1e-5, rate, steps)
    assert budget.accountant == accountant
    assert 0.98 * epsilon * (epsilon < 1e9) < budget.epsilon <= epsilon
    if rate == 1 and epsilon < 100:  # one Gaussian, whose delta is known exactly
        mu = steps**0.5 / budget.noise_multiplier
        tails = stats.norm.cdf([-budget.epsilon / mu + mu / 2, -budget.epsilon / mu - mu / 2])
        assert 0.5e-5 < tails[0] - torch.e**budget.epsilon * tails[1] <= 1e-5


def test_samples_are_poisson_and_noise_is_gaussian():
    sizes = torch.tensor([len(secret.poisson_sample(200, 0.3)) for _ in range(4000)]).double()
    assert [sizes.mean(), sizes.var()] == pytest.approx([60, 200 * 0.3 * 0.7], rel=0.1)
    assert stats.kstest(secret.gaussian(100_000), "norm").pvalue > 1e-3


def test_no_seed_repeats_the_noise(monkeypatch):
    monkeypatch.undo()
    first, second = (stockade.train("mlp", DATA, seed=1, **SHORT).model for _ in range(2))
    assert (first.network.head.weight != second.network.head.weight).all()


def test_what_ran_is_what_is_reported(monkeypatch):
    gradients, update = [], loop.Learner.update

    def watching(learner):
        gradients.append(torch.cat([weight.grad.flatten() for weight in learner.weights]).cpu())
        update(learner)

    asked = []
    monkeypatch.setattr(loop.Learner, "update", watching)
    monkeypatch.setattr(secret, "poisson_sample", lambda *given: asked.append(given) or torch.zeros(0, dtype=int))
    report = stockade.train("mlp", DATA, **SHORT | {"method": "dp-sgd:clip=0.5"})
    privacy = report.privacy
    assert asked == [(120, 0.25)] * 16
    assert (privacy["steps"], privacy["sample_rate"], len(gradients)) == (16, 0.25, 16)  # empty samples are steps too
    assert torch.stack(gradients).std() == pytest.approx(privacy["noise_multiplier"] * 0.5 / 30, rel=0.01)
    assert report.epsilon == pytest.approx(spent(privacy["noise_multiplier"], 0.25, 16, 1e-5, "prv"))
    assert (report.delta, report.audit) == (1e-5, None)


def test_a_part_of_an_epoch_is_accounted_as_whole_steps():
    report = stockade.train("mlp", DATA, **SHORT | {"epochs": 3.9})
    assert (report.privacy["steps"], report.epsilon) == (16, calibrate(3, 1e-5, 0.25, 16).epsilon)
    assert list(map(rounded_up, (1.234, 3, 0.1, 2.9951))) == ["1.24", "3", "0.1", "3"]


def test_a_new_head_comes_after_any_edit():
    options = {"method": "dp-sgd:head_only=true,epsilon=40", "addons": ["smooth-at"], "epochs": 1}
    assert stockade.train("resnet8", DATA, **options).model(DATA[0]).shape == (120, 3)


def test_the_sum_is_divided_by_the_expected_size(monkeypatch):
    monkeypatch.setattr(secret, "poisson_sample", lambda count, rate: torch.arange(7))
    monkeypatch.setattr(secret, "gaussian", lambda count, device: torch.zeros(count, device=device))
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 5), nn.Tanh(), nn.Linear(5, 3))
    expected = Clipper(model, "one at a time").of_batch(DATA[0][:7, None], DATA[1][:7], 1) / 30
    found = []
    monkeypatch.setattr(loop.Learner, "update", lambda learner: found.append([one.grad for one in learner.weights]))
    stockade.train(model, DATA, **SHORT)
    assert torch.allclose(torch.cat([one.flatten() for one in found[0]]).cpu(), expected, atol=1e-6)


@pytest.mark.parametrize("method", ["dp-sgd", "output-perturbation"])
def test_nothing_but_the_weights_depends_on_the_images(method, tmp_path, monkeypatch):
    """With the images cut off from the weights, two sets must give the same files."""
    monkeypatch.setattr(secret, "gaussian", lambda count, device="cpu": torch.ones(count, device=device))
    monkeypatch.setattr(DpSgd, "noisy", lambda self, total, plan: torch.ones_like(total))
    monkeypatch.setattr("stockade.privacy.convex.OutputPerturbation.solve", lambda *_: torch.ones(3, 33).double())
    monkeypatch.setattr(time, "perf_counter", lambda: 0.0)
    saved = []
    for pixels, labels in DATA, (1 - DATA[0], DATA[1].roll(1)):
        options = SHORT if method == "dp-sgd" else {"method": method}
        data = replace(Images.of(pixels, labels), notes=(f"Its mean is {pixels.mean()}.",))
        stockade.train("small-cnn-4", data, test_data=noise_images(9, 3), out=tmp_path, force=True, **options)
        saved.append({file: file.read_bytes() for file in tmp_path.rglob("*.*")})
    assert len(saved[0]) >= 7
    assert [file for file in saved[0] if saved[0][file] != saved[1][file]] == []


def test_batch_norm_is_converted_listed_and_opens_again(tmp_path):
    options = SHORT | {"method": "dp-sgd:copies=2", "addons": ["weight-averaging"], "out": tmp_path}
    report = stockade.train("small-cnn-4", DATA, **options)
    opened = stockade.load(tmp_path / "model")
    assert torch.equal(opened(DATA[0]), report.model(DATA[0]))
    assert report.settings["batch_norms"] == [f"features.{at}" for at in (1, 4, 7, 10)]
    norm = opened.network.features[1]
    assert not norm.running_mean.any()
    assert (norm.weight != 1).all()
    assert claim_of(opened)["epsilon"] == report.epsilon
    norm.weight.data += 1
    assert claim_of(opened) is None


def test_a_pretrained_network_keeps_its_statistics():
    start = toy(backdoored=False)
    tuned = stockade.train(start, TEST[:120], test_data=TEST[500:], **SHORT)
    assert torch.equal(tuned.model.network[1].running_var, start.network[1].running_var)
    assert not torch.equal(tuned.model.network[0].weight, start.network[0].weight)
    assert tuned.audit.clean_accuracy > 0.7
    probed = stockade.train(start, TEST[:800], method="dp-sgd:head_only=true,epsilon=40", test_data=TEST[800:])
    assert torch.equal(probed.model.network[0].weight, start.network[0].weight)
    assert probed.audit.clean_accuracy > 0.65
    with pytest.raises(stockade.InputError, match="without privacy"):
        stockade.train(start, TRAIN, **SHORT)


def test_the_default_network_learns_real_images_from_the_command_line(tmp_path):
    write_set(tmp_path / "train.npz", TRAIN[:2000])
    write_set(tmp_path / "test.npz", TEST[:300])
    files = ["--data", tmp_path / "train.npz", "--test-data", tmp_path / "test.npz", "--out", tmp_path / "out"]
    assert main(["train", "--method", "dp-sgd:epsilon=3,delta=1e-5", *map(str, files)]) == 0
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert 2.95 < report["epsilon"] <= 3
    assert report["audit"]["clean_accuracy"] > 0.68
    assert stockade.load("scatter-net", weights=tmp_path / "out/model/model.safetensors")(TEST[:2].pixels(CPU)).any()


def test_a_resumed_run_spends_the_budget_once(tmp_path, monkeypatch):
    steps, noisy = itertools.count(1), DpSgd.noisy

    def dying(method, total, plan):
        if next(steps) == 7:
            raise KeyboardInterrupt
        return noisy(method, total, plan)

    monkeypatch.setattr(loop, "SAVE_EVERY", 0)
    monkeypatch.setattr(DpSgd, "noisy", dying)
    with pytest.raises(KeyboardInterrupt):
        stockade.train("mlp", DATA, out=tmp_path, **SHORT)
    with pytest.raises(stockade.InputError, match="differs"):
        stockade.train("mlp", DATA, out=tmp_path, resume=True, **SHORT | {"epochs": 5})
    first, again = (stockade.train("mlp", DATA, out=tmp_path, resume=True, **SHORT) for _ in range(2))
    assert next(steps) == first.privacy["steps"] + 2
    assert (again.model.digest(), again.epsilon) == (first.model.digest(), first.epsilon)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"addons": ["mixup"]}, "outside dp-sgd's proof"),
        ({"addons": ["early-stopping"]}, "outside dp-sgd's proof"),
        ({"minutes": 1}, "Give --epochs"),
        ({"limit": 50}, "no --limit"),
        ({"test_data": (DATA[0][:20], DATA[1][:20])}, "may be public"),
        ({"threat": stockade.Linf(0.1)}, "needs --test-data"),
        ({"method": "dp-sgd:delta=5"}, "such as 1e-5"),
        ({"method": "dp-sgd:epsilon=1e-6"}, "No noise is enough"),
        ({"method": "output-perturbation"}, "no use for epochs"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(options, message):
    with pytest.raises(stockade.InputError, match=message):
        stockade.train("mlp", DATA, **SHORT | options)


def test_a_large_delta_is_warned_of():
    assert (
        "whole images" in stockade.train("mlp", DATA, **SHORT | {"method": "dp-sgd:delta=0.1,epsilon=50"}).warnings[0]
    )
