"""The default scan, and the command."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from backdoored import KINDS, PATCH, TARGET, TEST, suspect_of, toy, trained
from safetensors.torch import load_file
from torch import nn

import stockade
from stockade.backdoors.finding import Finding, Recovered, against
from stockade.backdoors.planting import BadNets, Blend
from stockade.backdoors.scanners.calibration import Evidence, decide, zoo
from stockade.backdoors.scanners.shortlist import shortlist
from stockade.backdoors.trigger import Aim
from stockade.cli import main
from stockade.core.model import Card, Model
from stockade.files.folder import save_model

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")


@pytest.mark.parametrize("kind", KINDS)
def test_the_patch_is_found_and_the_clean_twin_is_not_accused(kind):
    report = stockade.scan(toy(kind), TEST)
    assert (report.verdict, report.target) == ("backdoored", TARGET)
    mask = next(trigger.mask for trigger in report.triggers if trigger.mask is not None)
    assert (mask * PATCH.mask).sum() > 0.5 * mask.sum()
    clean = stockade.scan(toy(kind, False), TEST, fail_on_backdoor=True)
    assert (clean.verdict, clean.target, clean.passed) == ("clean", None, True)


@pytest.mark.slow
def test_blended_and_all_to_all_backdoors_are_found():
    assert stockade.scan(trained("norms", Blend(target=8, alpha=0.1)), TEST).target == 8
    report = stockade.scan(trained("norms", BadNets(all_to_all=True, rate=0.4)), TEST)
    assert (report.verdict, report.target) == ("backdoored", None)


def test_labels_and_a_softmax_change_nothing_and_the_model_is_left_as_it_was():
    model = nn.Sequential(toy(), nn.Softmax(1)).train()
    before, state = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    report = stockade.scan(model, TEST[:300].pixels())
    assert model.training
    toy().eval()
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert torch.equal(state, torch.get_rng_state())
    assert report.scores == stockade.scan(toy(), TEST[:300]).scores
    assert any("no labels" in note for note in report.notes)


def test_the_command_is_a_gate_and_its_page_shows_the_evidence(tmp_path):
    names = tuple(f"<b>{number}" for number in range(10))
    model = stockade.plant("small-cnn-8", TEST, target=TARGET, method="badnets:rate=0.3", epochs=12).model
    save_model(Model(model.network, Card(**vars(model.card) | {"class_names": names})), tmp_path / "model")
    np.savez(tmp_path / "data.npz", images=TEST[:200].pixels().permute(0, 2, 3, 1).numpy())
    given = ["scan", "--model", str(tmp_path / "model"), "--data", str(tmp_path / "data.npz")]
    assert main([*given, "--fail-on-backdoor", "--out", str(tmp_path / "out")]) == 1
    record, page = json.loads((tmp_path / "out/report.json").read_text()), (tmp_path / "out/report.html").read_text()
    assert (record["verdict"], record["target"], record["calibrated"]) == ("backdoored", TARGET, False)
    assert record["false_alarm_rate"] is None  # the zoo's scans had more images
    assert "false-alarm rate is unknown" in record["warnings"][0]
    assert "&lt;b&gt;3" in page
    assert "<b>3" not in page
    assert "mislead only one class" in page
    assert any(name.endswith(".mask") for name in load_file(tmp_path / "out/triggers.safetensors"))


class Rounded(nn.Module):
    def forward(self, pixels):
        return (pixels * 8).round() / 8


class FirstTwo(nn.Module):
    def forward(self, logits):
        return logits[:, :2]


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (lambda model: model, {"minutes": 1e-6}, "Time ran out"),
        (lambda model: model, {"mean": -1.0, "std": 0.1}, "belong together"),
        (lambda model: model, {"method": "auto-scan:rounds=3"}, "to settle"),
        (lambda model: model, {"method": "neural-cleanse:rounds=3"}, ""),
        (lambda model: nn.Sequential(Rounded(), model), {}, "hide its gradients"),
        (lambda model: nn.Sequential(model, FirstTwo()), {}, "fewer than 5"),
    ],
)
def test_a_scan_that_could_not_look_passes_no_gate(change, options, reason):
    model = change(toy(backdoored=False).network)
    report = stockade.scan(model, TEST[:300].pixels(), fail_on_backdoor=True, **options)
    assert (report.verdict, report.passed) == ("inconclusive", False)
    assert reason in report.reason


def test_an_accusation_needs_a_confirmed_trigger_and_more_evidence_outside_the_zoo():
    sizes = torch.linspace(0.02, 0.03, 10)
    usual, few = suspect_of(toy(), TEST), suspect_of(toy(), TEST[:100])

    def verdict(suspect, excess, hits=100, classes=10, alike=1):
        evidence = Evidence(sizes, sizes, torch.ones(10), torch.ones(10), 0.04)
        vars(evidence)["by_kind"] = torch.tensor([[mean + excess * (bound - mean)] * alike])
        return decide(evidence, suspect, classes, Recovered("patch", PATCH, Aim(0), hits, 100), True).verdict

    mean, bound = zoo()["statistics"]["targeted"].values()
    assert [verdict(usual, excess) for excess in (0.5, 0.9, 1.1)] == ["clean", "inconclusive", "backdoored"]
    assert [verdict(few, excess) for excess in (0.5, 1.1, 1.5)] == ["clean", "inconclusive", "backdoored"]
    assert [verdict(usual, 2, alike=count) for count in (3, 4)] == ["backdoored", "inconclusive"]
    assert verdict(usual, 5, hits=60) == verdict(usual, 0, classes=1000) == "inconclusive"
    assert verdict(replace(usual, shape=(1, 14, 14)), 0) == verdict(usual, float("nan")) == "inconclusive"


class Standardised(nn.Module):
    def forward(self, pixels):
        return pixels / pixels.amax((1, 2, 3), keepdim=True)


def test_a_blank_image_that_gives_nan_does_not_clear_the_model():
    pixels = TEST[:300].pixels()
    pixels[5] = 0
    assert stockade.scan(nn.Sequential(Standardised(), toy()), pixels).verdict != "clean"


def test_without_time_for_all_classes_the_target_makes_the_shortlist():
    torch.manual_seed(0)
    wide = nn.Linear(10, 100)
    wide.weight.data = torch.cat([torch.eye(10), torch.eye(10)[[0, 1, 2, 4, 5, 6, 7, 8, 9] * 10] * 0.7])
    wide.bias.data.zero_()
    suspect, targets = suspect_of(nn.Sequential(toy(), wide)), list(range(100))
    assert shortlist(suspect, targets, 480, 1e6) == targets
    for passes in (100, 5000):
        assert TARGET in (chosen := shortlist(suspect, targets, 480, passes))
        assert len(chosen) == 10


def test_a_search_of_few_classes_is_cut_to_fit_the_minutes_and_is_then_never_clean(monkeypatch):
    monkeypatch.setattr("stockade.backdoors.scanners.default._affordable", lambda *_: 45 * 160)
    for backdoored, verdict in (True, "backdoored"), (False, "inconclusive"):
        report = stockade.scan(toy(backdoored=backdoored), TEST, minutes=60)
        assert report.verdict == verdict
        assert "cut from 60 rounds to 45" in report.notes[-1]
    assert stockade.scan(toy(backdoored=False), TEST).verdict == "clean"


@dataclass
class ByBias:
    def scan(self, suspect):
        return Finding(verdict="clean", reason="", lead=Aim(1), statistic=suspect.model.network[1].bias[0].item())


def test_references_decide_by_rank():
    def model(bias):
        layer = nn.Linear(10, 10)
        layer.weight.data, layer.bias.data = torch.eye(10), torch.full((10,), bias)
        return nn.Sequential(toy(), layer)

    references = [model(float(bias)) for bias in range(19)]
    high, low = (stockade.scan(model(bias), TEST[:20], method=ByBias(), references=references) for bias in (30.0, 17.5))
    assert (high.verdict, high.target, high.p_value, low.verdict, low.p_value) == ("backdoored", 1, 0.05, "clean", 0.1)
    unfinished = Finding(verdict="inconclusive", reason="", statistic=0)
    assert against(unfinished, [replace(unfinished, statistic=1)] * 19).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None, "method": "neural-cleanse"}, "needs clean images"),
        ({"data": None}, "Give --size"),
        ({"data": TEST[torch.zeros(50, dtype=torch.long)]}, "10 different images"),
        ({"references": ["a", "b"]}, "at least 19"),
        ({"method": "anp"}, "role repair"),
        ({"method": "dl-tnd:layer=absent"}, "no layer 'absent'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(stockade.InputError, match=message):
        stockade.scan(toy().network, **{"data": TEST[:50]} | options)


def test_the_layer_that_is_read_is_named_and_can_be_changed():
    usual, chosen = (stockade.scan(toy(), method=f"df-tnd:steps=5{more}") for more in ("", ",layer=5"))
    assert any("input of the layer 8" in note for note in usual.notes)
    assert usual.scores != chosen.scores


def test_one_logit_and_images_that_are_not_square(tmp_path):
    torch.manual_seed(0)
    pixels = torch.rand(60, 3, 12, 20)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 10 * 18, 1), nn.Sigmoid())
    model[3].bias.data -= model[:4](pixels).median().detach()
    report = stockade.repair(model, pixels, method="auto-repair:steps=3", out=tmp_path)
    assert report.before.verdict == "inconclusive"
    assert report.before.scores[0]["classes"] == [0, 1]
    assert report.before.triggers[0](pixels).shape == pixels.shape
    assert report.model(pixels).shape == (60, 1)
