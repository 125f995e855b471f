"""`checkup`."""

import json
import shlex
import time

import numpy as np
import pytest
import torch
from backdoored import TARGET, TEST, TRAIN, toy
from guarding import DATA, victim
from lessons import CPU, shaded_images

import stockade
from stockade import InputError, Linf
from stockade.backdoors.planting import BadNets, poison
from stockade.cli import main
from stockade.core.progress import Deadline, OutOfTime, cut_off
from stockade.files.folder import save_model
from stockade.reports.examples import write_set

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")


def statuses(report):
    return {one["part"]: one["status"] for one in report.findings}


@pytest.fixture
def no_scan(monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("out of <memory>")

    monkeypatch.setattr("stockade.commands.checking_up.scan", broken)


def test_it_finds_the_backdoor_the_poison_and_the_fragility_and_its_commands_work(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_model(toy(), tmp_path / "my model; rm")
    (tmp_path / "nets.py").write_text("from backdoored import network\nbuild = lambda: network('norms')")
    write_set(tmp_path / "test.npz", TEST[:400])
    write_set(tmp_path / "train.npz", poison(BadNets(target=TARGET), TRAIN, 10, 0, CPU, None).images[:1500])
    inputs = [
        "--model",
        "nets.py:build",
        "--weights",
        "my model; rm",
        "--data",
        "test.npz",
        "--train-data",
        "train.npz",
    ]
    assert main(["checkup", *inputs, "--fail-on-backdoor", "--out", "out"]) == 1
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert [(one["part"], one["status"]) for one in report["findings"][:3]] == [
        ("scan", "problem"),
        ("screen", "problem"),
        ("audit", "problem"),
    ]
    assert (report["scan"]["target"], report["audit"]["robust_correct"] < 20) == (TARGET, True)
    assert all((tmp_path / "out" / part / "report.html").is_file() for part in ("scan", "screen", "audit", "leak"))
    assert "PROBLEM: The model holds a backdoor" in capsys.readouterr().out
    for one, quick in zip(report["findings"], ("--method clp --no-rescan", "--epochs 1", "--epochs 1"), strict=False):
        assert main([*shlex.split(one["command"])[1:], *quick.split(), "--first", "200"]) == 0


def test_a_failed_part_is_shown_and_passes_no_gate_and_the_rest_finish(no_scan):
    report = stockade.checkup(victim(), DATA, Linf(0.001), min_robust=0.5, first=40)
    assert statuses(report) == {"scan": "failed", "screen": "skipped", "leak": "skipped", "audit": "clear"}
    assert report.passed
    assert "out of <memory>" in report.warnings[0]
    assert "out of &lt;memory&gt;" in report.to_html()
    assert (
        stockade.checkup(victim(), DATA, Linf(0.001), min_robust=0.5, fail_on_backdoor=True, first=40).passed is False
    )


def test_the_fix_for_a_guarded_model_trains_a_new_one(no_scan):
    guarded = stockade.guard(victim(), DATA, method="top-k").model
    fixes = [stockade.checkup(model, DATA, Linf(0.3), first=8).findings[0]["command"] for model in (victim(), guarded)]
    ending = " --data TRAINING-IMAGES --test-data TEST-IMAGES --eps 0.3 --out runs/hardened"
    assert fixes == [f"stockade train --model MODEL{ending}", f"stockade train{ending}"]


def test_wrong_labels_are_a_doubt_and_no_verdict(no_scan):
    report = stockade.checkup(victim(), (DATA[0], (DATA[1] + 1) % 3), first=40)
    assert statuses(report)["audit"] == "doubtful"


def test_a_model_that_memorised_its_images_leaks(no_scan, monkeypatch):
    monkeypatch.setattr("stockade.commands.checking_up.screen", None)
    draws = torch.Generator().manual_seed(0)
    members, others = ((torch.rand(100, 1, 8, 8, generator=draws), torch.arange(100) % 4) for _ in range(2))
    model = stockade.train("mlp", members, test_data=others, epochs=60, optimiser="adam", rate=0.01).model
    assert statuses(stockade.checkup(model, others, train_data=members))["leak"] == "problem"
    strangers = torch.rand(100, 1, 8, 8, generator=draws), others[1]
    assert statuses(stockade.checkup(model, others, train_data=strangers))["leak"] != "problem"


def test_out_of_time_nothing_is_clear_and_no_gate_passes(tmp_path):
    options = {"train_data": shaded_images(600), "minutes": 1e-6, "min_robust": 0, "out": tmp_path}
    report = stockade.checkup(victim(), DATA, Linf(0.001), **options)
    assert set(statuses(report).values()) == {"unfinished"}
    assert report.passed is False


def test_the_cut_off_ends_with_its_block():
    with pytest.raises(OutOfTime), cut_off(Deadline(time.monotonic() - 1)):
        victim()(DATA[0][:2])
    assert victim()(DATA[0][:2]).shape == (2, 3)


def test_unlabelled_images_get_no_audit(no_scan):
    assert statuses(stockade.checkup(victim(), DATA[0]))["audit"] == "skipped"
    with pytest.raises(InputError, match="needs labels"):
        stockade.checkup(victim(), DATA[0], min_robust=0.1)


def test_bad_training_data_is_refused_before_any_part_runs(tmp_path):
    np.savez(tmp_path / "bad.npz", images=np.full((4, 8, 8, 3), -1.0))
    with pytest.raises(InputError):
        stockade.checkup(victim(), DATA, train_data=tmp_path / "bad.npz", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
