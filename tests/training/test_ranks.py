"""Two real processes under torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lessons import batch_of, course_of, noise_images, shaded_images
from toys import exactly_robust, linear_task, small_cnn

from stockade import Linf
from stockade.training.learner import Learner

VARIANTS = [
    ["auto-at"],
    ["trades:steps=2", "awp", "cutmix", "weight-averaging", "early-stopping"],
    ["pgd-at:steps=2", "parseval:full=true", "lipschitz-penalty", "contractive", "cas", "feature-denoising"],
    ["free-at:replays=2", "awp"],
]
FURTHER = [
    ["yopo:passes=2"],
    ["atta", "self-training"],
    ["fast-at", "generated-data:width=8,sampling_steps=2"],
    ["ensemble-at"],
    ["dverge:members=2,steps=1"],
    ["mma:steps=2"],
    ["llr:steps=1"],
    ["curriculum-at:patience=1"],
    ["ibp"],
]


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    command = [*launcher, *loopback, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(Path(__file__).with_name("under_torchrun.py"), folder, json.dumps(VARIANTS))
    return folder


@pytest.fixture
def results(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def check_in_step(variant, results):
    first, second = (result[variant] for result in results)
    assert first == second
    assert len(set(first[:-2])) == len(first) - 2 >= 8


@pytest.mark.parametrize("variant", list(map(" ".join, VARIANTS)))
def test_ranks_hold_the_same_weights_after_every_update(variant, results):
    check_in_step(variant, results)


@pytest.mark.slow
def test_they_do_so_for_the_methods_with_state_or_helper_networks_too(tmp_path):
    torchrun(Path(__file__).with_name("under_torchrun.py"), tmp_path, json.dumps(FURTHER))
    for variant in FURTHER:
        check_in_step(" ".join(variant), [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)])


def test_ranks_agree_on_the_time_and_resume_together(results):
    assert results[0]["minutes"] == results[1]["minutes"]
    assert results[0]["resumed"]
    assert "differ in seed" in results[0]["disagreement"] == results[1]["disagreement"]


def test_a_shared_step_is_the_step_on_the_whole_batch(results):
    model, data = torch.nn.Sequential(small_cnn()[0], torch.nn.Flatten()), noise_images(8)
    Learner(model, course_of(data)).step(batch_of(*data, Linf(0)))
    assert results[0]["one step"] == pytest.approx(model[0].bias.tolist(), abs=1e-6)


def test_a_sharded_audit_writes_one_whole_report(folder, results):
    model, pixels, labels = linear_task(count=97)
    report, saved = json.loads((folder / "audit/report.json").read_text()), np.load(folder / "audit/adversarial.npz")
    assert results[0]["audit"] == results[1]["audit"]
    exact = [exactly_robust(model, pixels, labels, Linf(eps)) for eps in (0.01, 0.02)]
    assert [point["robust_correct"] for point in report["curve"]] == exact
    assert sum(stage["broken"] for stage in report["tried"]) == 2 * 97 - sum(exact)
    rows, examples = torch.from_numpy(saved["indices"]), torch.from_numpy(saved["images"]).permute(0, 3, 1, 2)
    assert (report["images"], len(rows)) == (97, 97 - exact[1])
    assert Linf(0.02).contains(pixels[rows], examples).all()
    assert (model(examples).argmax(1) != labels[rows]).all()


def test_the_command_line_speaks_once(tmp_path):
    pixels, labels = shaded_images()
    np.savez(tmp_path / "data.npz", images=pixels.permute(0, 2, 3, 1).numpy(), labels=labels.numpy())
    output = torchrun(
        "-m", "stockade", "train", "--data", tmp_path / "data.npz", "--eps", 0.01, "--epochs", 2, "--out", tmp_path
    )
    assert output.count("The model gets") == 1
    assert json.loads((tmp_path / "report.json").read_text())["settings"]["processes"] == 2


def test_private_ranks_sample_their_own_images_and_add_the_noise_once(results):
    (*first, own), (*second, other) = (result["private"] for result in results)
    assert first == second
    assert first[::2] == pytest.approx([1, 6], rel=0.01)
    assert (own, other) == ([[71, 1 / 3]] * 6, [[70, 1 / 3]] * 6)
