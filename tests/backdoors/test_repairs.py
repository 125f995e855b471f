import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backdoored import KINDS, PATCH, TARGET, TEST, TRAIN, accuracy, network, patient, success, toy
from safetensors.torch import load_file, save_file
from torch import nn
from toys import needs_torchscript

import stockade
from stockade.backdoors.repairs.gates import Gated, gated_layers
from stockade.backdoors.repairs.i_bau import IBau, hypergradient
from stockade.backdoors.repairs.pruning import Anp, Clp, FinePruning, Rnp, lipschitz_bounds
from stockade.backdoors.repairs.retraining import (
    Curve,
    FineTuning,
    FtSam,
    Mcr,
    Nad,
    TriggerUnlearning,
    attended_layers,
    attention,
    sharpest_moves,
)
from stockade.cli import main
from stockade.core import catalogue
from stockade.core.images import Images
from stockade.training.batch import Batch
from stockade.training.optimisers import Lamb

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")
QUICK = {"auto-repair": "steps=3", "anp": "steps=3", "clp": "", "nad": "epochs=1,teacher_epochs=1"}


def repaired(method, model=None):
    """Each call draws alike."""
    return method.repair(patient(model or toy())).eval()


def same(first, second, **tolerance):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.allclose(mine.float(), theirs.float(), **tolerance) for mine, theirs in pairs)


def only_zeroed(model):
    pairs = list(zip(model.state_dict().values(), toy().state_dict().values(), strict=True))
    return all(((mine == theirs) | (mine == 0)).all() for mine, theirs in pairs) and not same(model, toy())


@pytest.mark.parametrize("kind", ["norms", "plain", "transformer"])
@pytest.mark.parametrize("name", catalogue.ids("repair"))
def test_every_repair_gives_weights_for_the_users_own_class_and_leaves_the_original(name, kind, tmp_path):
    original = nn.Sequential(copy.deepcopy(toy(kind).network), nn.Softmax(1))
    method = f"{name}:{QUICK.get(name, 'epochs=1')}"
    report = stockade.repair(original, TEST[:200], method=method, rescan=False, out=tmp_path)
    assert same(original[0], toy(kind).network, rtol=0, atol=0)
    own = nn.Sequential(network(kind), nn.Softmax(1)).eval()
    own.load_state_dict(load_file(tmp_path / "model" / "model.safetensors"))
    assert torch.allclose(own(TEST[:50].pixels()), report.model(TEST[:50].pixels()), atol=1e-5)
    assert report.images == 40


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_removes_the_true_trigger_without_knowing_it(kind):
    report = stockade.repair(toy(kind), TRAIN[:2000], test_data=TEST)
    assert (report.before.target, report.verdict) == (TARGET, "clean")
    assert success(report.model) < success(toy(kind, backdoored=False)) + 0.05  # the twin's is its usual errors
    assert (report.accuracy_before, report.accuracy_after) == pytest.approx(
        (accuracy(toy(kind)), accuracy(report.model))
    )
    assert report.accuracy_after > report.accuracy_before - 0.02
    assert report.change_interval[0] < report.accuracy_after - report.accuracy_before < report.change_interval[1]
    assert report.recovered[0]["images"] == (TEST.labels != TARGET).sum()


def test_a_clean_model_keeps_its_accuracy_from_unlabelled_images(tmp_path):
    (tmp_path / "nets.py").write_text("from backdoored import network\ndef build(): return network('norms')")
    save_file(toy(backdoored=False).network.state_dict(), tmp_path / "weights.safetensors")
    np.savez(tmp_path / "data.npz", images=TRAIN[:1000].pixels().permute(0, 2, 3, 1).numpy())
    model = ["--model", f"{tmp_path}/nets.py:build", "--weights", str(tmp_path / "weights.safetensors")]
    out = tmp_path / "out"
    assert main(["repair", *model, "--data", str(tmp_path / "data.npz"), "--fail-on-backdoor", "--out", str(out)]) == 0
    assert "agrees with the original" in json.loads((out / "report.json").read_text())["finding"]
    assert accuracy(stockade.load(model[1], weights=out / "model")) > accuracy(toy(backdoored=False)) - 0.01


def test_a_failed_repair_says_so():
    report = stockade.repair(toy(), TEST[:500], method="fine-tuning:epochs=0", fail_on_backdoor=True)
    assert (report.verdict, report.passed) == ("backdoored", False)
    assert "The repair failed. Do not use this model." in report.warnings
    ruined = stockade.repair(toy(backdoored=False), TEST[:500].pixels(), method="clp:u=0", fail_on_backdoor=True)
    assert (ruined.harmed, ruined.passed) == (True, False)


@needs_torchscript
def test_a_scripted_model_is_refused():
    with pytest.raises(stockade.InputError, match="TorchScript"):
        stockade.repair(torch.jit.script(toy().network), TEST[:100])


def test_fine_tuning():
    assert same(repaired(FineTuning(epochs=0)), toy(), rtol=0, atol=0)
    losses = [
        F.cross_entropy(model(TEST[:800].pixels()), TEST.labels[:800]) for model in (repaired(FineTuning()), toy())
    ]
    assert losses[0] < losses[1]


@pytest.mark.slow
def test_trigger_unlearning():
    true = TriggerUnlearning().unlearn(patient(toy()), [PATCH]).eval()
    assert success(true) < 0.05
    assert accuracy(true) > accuracy(toy()) - 0.02
    methods = "trigger-unlearning", "trigger-unlearning:share=0"
    recovered, plain = (success(stockade.repair(toy(), TEST, method=one, rescan=False).model) for one in methods)
    assert recovered < 0.2 < plain
    with pytest.raises(stockade.InputError, match="needs a trigger"):
        stockade.repair(toy(backdoored=False), TEST[:400], method="trigger-unlearning")


def test_fine_pruning_removes_a_dormant_channel_first_and_for_good():
    clean = toy(backdoored=False).network
    model = nn.Sequential(nn.Conv2d(1, 9, 3, 4), nn.ReLU(), nn.Flatten(), nn.Linear(9 * 49, 10))
    torch.manual_seed(0)
    nn.init.uniform_(model[0].weight, -0.3, 0.5), nn.init.zeros_(model[0].bias)
    model = stockade.train(model, TRAIN, epochs=2, optimiser="adam", rate=0.01, test_data=TEST[:9]).model.network
    model[0].weight.data[4], model[0].bias.data[4] = 2 * PATCH.pattern[:, 24:27, 24:27] - 1, -4.5
    model[3].weight.data[TARGET, 4 * 49 : 5 * 49] = 500
    assert success(model) > 0.99 > success(clean)
    fixed = repaired(FinePruning(epochs=1, cost=0.02), model)
    assert not fixed.network[3].weight[:, 4 * 49 : 5 * 49].any()
    assert success(fixed) < 0.1


def test_mcr():
    def weighing(value):
        layer = nn.Linear(1, 1, bias=False)
        layer.weight.data.fill_(value)
        return layer

    for chain, middle in ((False, 1.5), (True, 1)):
        curve = Curve(weighing(0), weighing(4), chain)
        assert curve.bend[0].item() == 2
        curve.bend[0].data.fill_(1)
        assert [curve.at(place)["weight"].item() for place in (0, 0.5, 1)] == [0, middle, 4]
        curve(torch.ones(1, 1)).backward()
        assert [name for name, weight in curve.named_parameters() if weight.grad is not None] == ["bend.0"]
    start = repaired(Mcr(epochs=1, place=0))
    assert all(map(torch.equal, start.parameters(), toy().parameters(), strict=True))
    assert not torch.equal(start.network[1].running_mean, toy().network[1].running_mean)


def test_nad():
    assert attention(torch.tensor([[[[1.0, 0]], [[1, 2]]]]))[0].tolist() == pytest.approx([2 / 20**0.5, 4 / 20**0.5])
    maps = torch.rand(2, 5, 3, 3)
    assert torch.allclose(attention(maps), attention(7 * maps.flip(1)), atol=1e-5)
    assert attended_layers(patient(toy())) == ["network.5"]

    def trained(objective):
        ready = patient(toy())
        prepared = {"teacher": toy(backdoored=False), "layers": attended_layers(ready)}
        return ready.train(ready.copy(), objective, Nad(epochs=1).schedule, prepared=prepared)

    assert same(trained(Nad(beta=0)), trained(FineTuning()), atol=1e-6)
    assert not same(trained(Nad()), trained(FineTuning()), atol=1e-3)
    with pytest.raises(stockade.InputError, match="feature maps"):
        Nad().repair(patient(nn.Sequential(nn.Flatten(), nn.Linear(784, 10))))


def test_anp():
    ready, pixels = patient(toy()), TEST[:200].pixels()
    gated = Gated(ready.copy(), list(gated_layers(ready)))
    assert torch.equal(gated(pixels), toy()(pixels))
    batch = Batch.of(pixels, TEST.labels[:200], stockade.Linf(0))
    worst = Anp().craft(gated, batch)
    assert worst.abs().max() <= 0.4
    assert Anp().score(gated, batch, worst) > 1.5 * Anp().score(gated, batch, worst[:, torch.randperm(40)])
    fixed = repaired(Anp(threshold=0.2))
    assert only_zeroed(fixed)
    assert success(fixed) < 0.6
    assert accuracy(fixed) > accuracy(toy()) - 0.02
    with pytest.raises(stockade.InputError, match="no convolution or hidden layer"):
        gated_layers(patient(nn.Sequential(nn.Flatten(), nn.Linear(784, 10))))


def test_rnp():
    ready = patient(toy())
    forgetful = Rnp().forgetful(ready)
    assert accuracy(forgetful) < 0.3
    assert all(weight.isfinite().all() for weight in forgetful.parameters())
    assert only_zeroed(repaired(Rnp(epochs=10, threshold=0.5)))
    short = replace(ready, images=ready.images[:20])
    Rnp(epochs=1).forgetful(short)
    assert "never brought accuracy down" in short.notes[-1]


def test_i_bau():
    for rounds, expected in ((5, 1.638), (0, 0)):
        weight, offset = torch.tensor(1.0, requires_grad=True), torch.tensor(2.0, requires_grad=True)
        (direction,) = hypergradient((offset - 2 * weight) ** 2 / 2, offset**2 / 2, offset, [weight], rounds)
        assert direction.item() == pytest.approx(expected, abs=1e-3)
    batch, model = Batch.of(TEST[:9].pixels(), TEST.labels[:9], stockade.Linf(0)), patient(toy()).copy()
    losses = [IBau()._direction(model, batch, batch, size * PATCH.pattern)[0] for size in (0, 1)]
    assert losses[0] != losses[1]  # one in a hundred of nine images is still one


def test_ft_sam():
    moves = sharpest_moves(torch.tensor([[1.0], [2]]), torch.tensor([[3.0], [2]]), 2)
    assert torch.cat(moves).tolist() == pytest.approx([1.2, 3.2])
    assert sharpest_moves([torch.ones(2)], [torch.zeros(2)], 2)[0].tolist() == [0, 0]
    assert same(repaired(FtSam(epochs=1, rho=0, smoothing=0)), repaired(FineTuning(epochs=1)), atol=1e-5)
    assert not same(repaired(FtSam(epochs=1, smoothing=0)), repaired(FineTuning(epochs=1)), atol=1e-4)
    still = repaired(FtSam(epochs=1, rate=1e-30))
    assert all(map(torch.allclose, still.parameters(), toy().parameters(), strict=True))


class PreActivated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 64, 3), nn.Conv2d(64, 64, 1)
        self.norm, self.head = nn.BatchNorm2d(64), nn.Linear(64, 10)

    def forward(self, pixels):
        return self.head(self.second(self.norm(self.first(pixels)).relu()).mean((2, 3)))


def test_clp_pairs_layers_by_data_flow():
    torch.manual_seed(0)
    model = PreActivated().eval()
    usual = lipschitz_bounds(patient(model))["network.norm"]
    model.first.weight.data[9] *= 50
    fixed = stockade.repair(model, size=14).model.network
    assert (fixed.norm.weight == 0).nonzero().tolist() == [[9]]
    model.norm.running_var[9] *= 2500
    assert torch.allclose(lipschitz_bounds(patient(model))["network.norm"], usual, rtol=1e-4)

    plain = nn.Sequential(nn.Conv2d(2, 1, (1, 2), bias=False), nn.Flatten(), nn.Linear(2, 10))
    plain[0].weight.data = torch.eye(2).view(1, 2, 1, 2)
    ready = patient(plain, Images.of(torch.rand(20, 2, 2, 2), None))
    assert lipschitz_bounds(ready)["network.0"].item() == pytest.approx(1)
    assert same(Clp(u=3).repair(ready), plain)


def test_lamb_moves_each_tensor_by_a_share_of_its_size():
    weights = [torch.full((4,), size, requires_grad=True) for size in (0.1, 10.0)]
    for weight in weights:
        weight.grad = torch.ones(4)
    Lamb([{"params": weights, "weight_decay": 0}], 0.01).step()
    assert [weight[0].item() for weight in weights] == pytest.approx([0.099, 9.9])
