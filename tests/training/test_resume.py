import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from lessons import shaded_images
from torch import nn
from toys import small_cnn

import stockade
from stockade import InputError, Linf
from stockade.cli import main
from stockade.training import budgeting, loop
from stockade.training.store import Store

pytestmark = [
    pytest.mark.filterwarnings("ignore::stockade.StockadeWarning"),
    pytest.mark.usefixtures("short_blind_search"),
]
DATA = shaded_images(130)


def train(out=None, **options):
    model = nn.Sequential(nn.Dropout(0.1), small_cnn(classes=3))
    return stockade.train(model, DATA, Linf(0.01), **{"epochs": 3, "batch_size": 32, "out": out} | options)


@pytest.fixture
def interrupt(monkeypatch):
    """Save after every step, and stop the run after every `gap` writes."""
    monkeypatch.setattr(loop, "SAVE_EVERY", 0)
    write, writes = Store._write, itertools.count(1)

    def every(gap):
        def failing(self, name, value):
            write(self, name, value)
            if next(writes) % gap == 0:
                raise KeyboardInterrupt

        monkeypatch.setattr(Store, "_write", failing)

    return every


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "trades:steps=2", "addons": ["awp", "cutmix", "weight-averaging", "cas", "lipschitz-penalty"]},
        {"method": "free-at:replays=2", "addons": ["parseval:full=true", "cutout"]},
        {"method": "atta", "extra_data": DATA[0].flip(3)},
        {"method": "yopo:passes=2", "addons": ["generated-data:width=8,sampling_steps=2,epochs=1"]},
        {"method": "mma:steps=2", "addons": ["contractive:weight=1e-6"]},
        {"method": "curriculum-at:patience=1", "epochs": 5},
        {"method": "ibp"},
        {"method": "ensemble-at:epochs=1"},
        {"method": "dverge:members=2,steps=1,epochs=1"},
    ],
    ids=lambda options: options.get("method", "default"),
)
def test_a_run_that_is_stopped_again_and_again_ends_as_an_unbroken_one(options, interrupt, tmp_path):
    unbroken, stops = train(**options), 0
    interrupt(4)
    while not (tmp_path / "report.json").exists():
        try:
            resumed = train(tmp_path, resume=True, **options)
        except KeyboardInterrupt:
            stops += 1
            assert stops < 100
    assert stops >= 2  # free-at has only six batches
    assert resumed.model.digest() == unbroken.model.digest()
    assert resumed.epochs == unbroken.epochs


def test_the_steps_that_were_fitted_to_the_time_are_kept(interrupt, monkeypatch, tmp_path):
    monkeypatch.setattr(budgeting, "_seconds", lambda work, patience, course: 60.0)
    unbroken = train(minutes=100, epochs=None)
    interrupt(8)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, minutes=100, epochs=None)
    interrupt(10**6)
    monkeypatch.setattr(budgeting, "_seconds", lambda work, patience, course: 600.0)
    assert train(tmp_path, minutes=100, epochs=None, resume=True).model.digest() == unbroken.model.digest()


def test_a_checkpoint_serves_only_its_own_run(tmp_path):
    finished = train(tmp_path)
    assert train(tmp_path, resume=True).model.digest() == finished.model.digest()
    with pytest.raises(InputError, match="--resume"):
        train(tmp_path)
    with pytest.raises(InputError, match="differs from this one in: seed, epochs"):
        train(tmp_path, resume=True, seed=1, epochs=2)
    assert train(tmp_path, force=True, seed=1).model.digest() == train(seed=1).model.digest()
    (tmp_path / "checkpoint" / "state.stockade.pt").write_bytes(b"half")
    with pytest.raises(InputError, match="no whole checkpoint"):
        train(tmp_path, resume=True, seed=1)


def test_a_full_disk_leaves_the_last_checkpoint_whole(monkeypatch, tmp_path):
    monkeypatch.setattr(loop, "SAVE_EVERY", 0)
    with monkeypatch.context() as patch:
        syncs = itertools.count()
        patch.setattr(os, "fsync", lambda file: next(syncs) < 6 or (_ for _ in ()).throw(OSError(28, "No space left")))
        with pytest.raises(InputError, match="No space left"):
            train(tmp_path)
    assert Store(tmp_path / "checkpoint").read("state")["history"]["batches"] == 3
    assert train(tmp_path, resume=True).model.digest() == train().model.digest()


KILLED = """
import os, signal, sys, torch
from stockade.cli import main
from stockade.training import loop
torch.set_num_threads(1)
loop.SAVE_EVERY, syncs = 0, iter(range(9))
os.fsync = lambda file: next(syncs, None) is not None or os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


def test_a_process_killed_in_the_middle_of_a_write_resumes(tmp_path):
    np.savez(tmp_path / "data.npz", images=DATA[0].permute(0, 2, 3, 1).numpy(), labels=DATA[1].numpy())
    command = ["train", "--data", str(tmp_path / "data.npz"), "--eps", "0.01", "--epochs", "3", "--batch-size", "32"]
    killed = subprocess.run([sys.executable, "-c", KILLED, *command, "--out", tmp_path / "killed"], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert not (tmp_path / "killed" / "report.json").exists()
    assert main([*command, "--out", str(tmp_path / "killed"), "--resume"]) == 0
    assert main([*command, "--out", str(tmp_path / "whole")]) == 0
    assert len({stockade.load(tmp_path / name / "model").digest() for name in ("killed", "whole")}) == 1


def test_a_checkpoint_of_format_1_opens(tmp_path):
    """Never make this fixture again: it stands for what users have saved."""
    shutil.copytree(Path(__file__).with_name("checkpoint_1"), tmp_path / "checkpoint")
    saved = Store(tmp_path / "checkpoint").read("state")
    network = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    nn.init.zeros_(network[1].weight), nn.init.zeros_(network[1].bias)
    options = {"method": "pgd-at", "addons": ["weight-averaging"], "epochs": 3, "batch_size": 32}
    report = stockade.train(network, DATA, Linf(0.01), out=tmp_path, resume=True, **options)
    assert 0 < saved["history"]["batches"] < report.settings["batches"]
    assert report.epochs[0] == saved["history"]["epochs"][0]
    assert report.training_seconds > saved["history"]["seconds"]
