import json
from pathlib import Path

import numpy as np
import pytest
from lessons import shaded_images

import stockade
from stockade.cli import main
from stockade.commands import rows
from stockade.core.errors import DiskError
from stockade.files.experiment import read_experiment
from stockade.training.learner import Learner
from stockade.training.store import Store

pytestmark = [
    pytest.mark.filterwarnings("ignore::stockade.StockadeWarning"),
    pytest.mark.usefixtures("short_blind_search"),
]
SHARED = 'data = "data.npz"\nmodel = "small-cnn-8"\neps = "3/255"\nepochs = 3\nbatch_size = 32\n'
ROWS = '[[run]]\nmethod = "standard"\n[[run]]\nname = "<b>$x^$|"\nmethod = "n-fgsm"\nwith = ["cutout"]\n'
MINE = """
import pathlib
import torch.nn.functional as F

pathlib.Path(__file__).with_name("ran").touch()

class Mine:
    def craft(self, model, batch):
        return batch.clean

    def score(self, model, batch, crafted):
        return F.cross_entropy(model(crafted), batch.labels, reduction="none").mean()
"""


@pytest.fixture
def write(tmp_path):
    pixels, labels = shaded_images()
    np.savez(tmp_path / "data.npz", images=pixels.permute(0, 2, 3, 1).numpy(), labels=labels.numpy())
    (tmp_path / "mine.py").write_text(MINE)

    def file(text):
        (tmp_path / "trial.toml").write_text(text, encoding="utf-8")
        return tmp_path / "trial.toml"

    return file


def test_one_table_has_each_rows_own_figures(write, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["compare", str(write("\ufeffSeeds = [0, 1]\n" + SHARED + ROWS)), "--out", str(out)]) == 0
    for row in json.loads((out / "report.json").read_text())["rows"]:
        reports = [json.loads((out / run["folder"] / "report.json").read_text()) for run in row["runs"]]
        assert [report["settings"]["seed"] for report in reports] == [0, 1]
        assert row["robust_accuracy"] == pytest.approx(sum(one["audit"]["robust_accuracy"] for one in reports) / 2)
        assert row["seconds"] == pytest.approx(sum(one["training_seconds"] for one in reports) / 2)
    assert reports[0]["settings"]["addons"] == ["cutout"]
    assert "| standard | " in capsys.readouterr().out
    assert "<b>$x" not in (out / "report.html").read_text()
    assert main(["compare", str(tmp_path / "trial.toml"), "--out", str(out)]) == 2


def test_it_goes_on_after_an_interruption_and_retrains_only_what_changed(write, tmp_path, monkeypatch):
    file, out, steps, step = write(SHARED + ROWS), tmp_path / "out", [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda self, batch: steps.append(1) or step(self, batch))
    with monkeypatch.context() as patch:
        patch.setattr(rows, "attack", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            stockade.compare(file, out=out)
    each = len(steps)
    assert len(stockade.compare(file, out=out).rows) == 2
    assert len(steps) == 2 * each
    stockade.compare(write(SHARED + ROWS + "rate = 0.05"), out=out, resume=True)
    assert len(steps) == 3 * each


def test_a_researchers_objective_takes_part_only_when_the_call_names_its_file(write, tmp_path):
    file = write(SHARED + '[[run]]\nmethod = "standard"\n[[run]]\nmethod = "mine.py:Mine"')
    with pytest.raises(stockade.InputError, match="--trust"):
        stockade.compare(file)
    assert not (tmp_path / "ran").exists()
    ours, theirs = stockade.compare(file, trust=[tmp_path / "mine.py"]).rows
    assert (theirs["name"], theirs["robust_accuracy"]) == ("Mine", ours["robust_accuracy"])
    assert stockade.compare(write(SHARED), method=f"{tmp_path}/mine.py:Mine").rows[0]["name"] == "Mine"


def test_rows_build_on_a_base_and_are_put_to_further_attacks(write, tmp_path):
    base = '[[base]]\nname = "elder"\nmethod = "standard"\n' + SHARED
    attacks = '[[attack]]\nname = "All"\nmethod = "pgd"\nnorm = "l2"\neps = 9\n[[attack]]\nmethod = "fgsm"\n'
    file = write(SHARED + base + attacks + '[[run]]\nteacher = "elder"\nmethod = "knowledge-distillation"')
    report = stockade.compare(file, out=tmp_path / "out")
    (elder,), (student,) = ((tmp_path / "out").glob(f"runs/{start}*") for start in ("base", "knowledge"))
    taught_by = json.loads((student / "report.json").read_text())["settings"]["teacher_sha256"]
    assert taught_by == [stockade.load(elder / "model").digest()]
    assert report.rows[0]["attacks"] == {"All": 0, "fgsm": pytest.approx(1, abs=0.1)}
    assert dict(zip(*report.cells(), strict=True))["All"] == "0.0%"


def test_a_row_that_fails_is_shown_as_failed(write):
    report = stockade.compare(write(SHARED + '[[run]]\nmethod = "ibp"\n[[run]]\nmethod = "standard"\nrate = 1e30'))
    assert [row[-1].split()[-1] for row in report.cells()[1:]] == ["proved", "failed"]
    assert "NaN" in report.warnings[-1]
    assert "failed" in report.to_html()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SHARED.replace('"3/255"', "3/255"), "line 3.*straight quotes"),
        (SHARED + "epoch = 3", "Did you mean epochs"),
        (SHARED + 'rate = "fast"', "rate must be a number"),
        (SHARED, "no rows"),
        (SHARED + '[run]\nmethod = "trades"', r"\[\[run\]\]"),
        (SHARED + ROWS + "eps = 0.1", "same for all"),
        (SHARED + ROWS + '[[run]]\nmethod = "trdes"', "Run 3.*trades"),
        (SHARED + ROWS + '[[run]]\nmethod = "standard"', "Two rows"),
        (SHARED + ROWS + 'teacher = "mine.py:Mine"', "--trust"),
        (SHARED + ROWS + 'model = "eldr"', "no model 'eldr'"),
        (SHARED + ROWS + '[[base]]\nname = "first"', "base 1 needs data"),
        (SHARED + ROWS + '[[attack]]\nmethod = "pgd"\nnorm = "l2"', "Attack pgd.*give an eps"),
        (SHARED + ROWS + '[[attack]]\nmethod = "pgd:step=3"', "no option 'step'"),
        (SHARED.replace("data.npz", "absent.npz") + ROWS, "absent.npz"),
    ],
)
def test_mistakes_are_named_before_any_training(text, message, write, monkeypatch):
    monkeypatch.setattr(rows, "train", None)
    with pytest.raises(stockade.InputError, match=message):
        stockade.compare(write(text))


@pytest.mark.parametrize("size", ["", "-full"])
def test_the_examples_have_every_method(size):
    folder = Path(__file__).parents[2] / "examples"
    files = [folder / f"{name}{size}.toml" for name in ("methods", "feature-distillation", "logit-distillation")]
    runs = [run for file in files for run in read_experiment(file, [folder.parent / "reference/nets.py"]).runs]
    named = {text.partition(":")[0] for run in runs for text in (run["method"], *run.get("with", ()))}
    roles = ("objective", "training-addon", "model-edit")
    named |= {"trimmed-loss", "abl", "epic", "dpa", "group-norm"}  # they are for poisoned or private data
    assert named | {"gaussian-noise"} == {entry["id"] for entry in stockade.methods() if entry["role"] in roles}


def test_a_full_disk_stops_the_table_and_is_no_failed_row(write, tmp_path, monkeypatch, capsys):
    keep = Store._write

    def full(store, name, value):
        if "n-fgsm" in store.folder.parent.name:
            raise DiskError("No space left on device.")
        keep(store, name, value)

    monkeypatch.setattr(Store, "_write", full)
    assert main(["compare", str(write(SHARED + ROWS)), "--out", str(tmp_path / "out")]) == 2
    assert "No space left" in capsys.readouterr().err
    assert not (tmp_path / "out" / "report.json").exists()

    # As a run with --force leaves a row if it dies before the first checkpoint.
    monkeypatch.undo()
    next(tmp_path.glob("out/runs/standard-*/checkpoint/state.*")).unlink()
    assert all(row["images"] for row in stockade.compare(write(SHARED + ROWS), out=tmp_path / "out").rows)
