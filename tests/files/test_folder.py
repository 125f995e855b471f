import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from toys import small_cnn

from stockade.core.errors import InputError
from stockade.core.model import Card, Framing, Model
from stockade.files.folder import save_model
from stockade.files.models import load

# Written by the first release. Never regenerate it: it stands for the folders that users have.
FORMAT_1 = Path(__file__).parent / "format_1"
IMAGES = (torch.arange(2 * 3 * 8 * 12) * 37 % 256 / 255).view(2, 3, 8, 12)
LOGITS = torch.tensor([[-0.61764, 0.33941, 0.64558], [-0.64784, 0.03693, -0.00431]])
CARD = Card(
    mean=(0.5, 0.4, 0.3),
    std=(0.25,),
    channels=3,
    framing=Framing(size=(8, 12), crop=0.875, interpolation="bicubic"),
    class_names=("cat", "dog", "élan"),
    logits="0",
    history={"method": "standard"},
)


def test_a_format_1_folder_still_opens():
    model = load(FORMAT_1)
    torch.testing.assert_close(model(IMAGES), LOGITS, atol=1e-4, rtol=0)
    assert model.card == replace(CARD, architecture={"source": "stockade", "name": "small-cnn-4"})


def test_saving_again_gives_the_same_folder(tmp_path):
    save_model(load(FORMAT_1), tmp_path / "model")
    assert (tmp_path / "model/stockade.json").read_text() == (FORMAT_1 / "stockade.json").read_text()
    assert load(tmp_path / "model").digest() == load(FORMAT_1).digest()
    with pytest.raises(InputError, match="not empty"):
        save_model(load(FORMAT_1), tmp_path / "model")


@pytest.mark.parametrize("weights", [FORMAT_1, FORMAT_1 / "model.safetensors"])
def test_a_folder_as_weights_brings_its_card(weights):
    assert load("small-cnn-4", weights=weights).card == load(FORMAT_1).card


def test_other_weights_do_not_inherit_the_history(tmp_path):
    torch.save(load(FORMAT_1).network.state_dict(), tmp_path / "other.pt")
    card = load(FORMAT_1, weights=tmp_path / "other.pt").card
    assert (card.history, card.mean) == ({}, CARD.mean)
    assert "assumed" in card.notes[0]


def test_a_module_takes_a_folder_without_being_changed(tmp_path):
    original = Model(small_cnn(classes=3, seed=1), CARD)
    save_model(original, tmp_path)
    mine = small_cnn(classes=3).train()
    before = Model(mine).digest()

    model = load(mine, weights=tmp_path)
    assert torch.equal(model(IMAGES), original(IMAGES))
    assert model.card == CARD
    assert mine.training
    assert Model(mine).digest() == before
    with pytest.raises(InputError, match=r"--model file\.py:factory --weights"):
        load(tmp_path)


def test_a_folder_never_runs_the_file_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("net.py").write_text("import torch\nopen('ran', 'w').close()\ndef build(): return torch.nn.Linear(12, 2)")
    original = load("net.py:build", std=0.5)
    save_model(original, Path("model"))
    Path("ran").unlink()

    with pytest.raises(InputError, match=r"--model net\.py:build --weights model$"):
        load("model")
    assert not Path("ran").exists()
    assert torch.equal(load("net.py:build", weights="model")(IMAGES), original(IMAGES))


@pytest.mark.parametrize("wrap", [lambda network: network, nn.DataParallel])
def test_the_weights_load_without_stockade(tmp_path, wrap):
    def tied():
        network = nn.Sequential(nn.Conv2d(3, 3, 3), nn.Conv2d(3, 3, 3))
        network[1].weight = network[0].weight
        return network

    original, mine = tied().to(memory_format=torch.channels_last), tied()
    save_model(Model(wrap(original), CARD), tmp_path)
    mine.load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(mine(IMAGES), original.cpu()(IMAGES))


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("format", 2, "format 2.*Upgrade"),
        ("format", "1", "format must be"),
        ("marks", [], "'marks'.*Upgrade"),
        ("preprocessing.flip", True, "'flip'.*Upgrade"),
        ("preprocessing", {"mean": None}, "all of"),
        ("preprocessing.std", [0], "above 0"),
        ("preprocessing.framing.size", [8], "size must be"),
        ("preprocessing.framing.crop", 0, "crop must be"),
        ("preprocessing.framing.interpolation", "open", "interpolation must be"),
        ("class_names", "cat", "class_names must be"),
        ("architecture.source", "os", "unknown"),
        ("architecture.name", "os.system", "not a built-in"),
        ("architecture.name", "small-cnn-8", "do not fit"),
        ("architecture.checkpoint_path", "other.pt", "'checkpoint_path'"),
    ],
)
def test_a_card_that_is_not_understood_is_refused(tmp_path, path, value, cause):
    folder = shutil.copytree(FORMAT_1, tmp_path / "model")
    record = inner = json.loads((folder / "stockade.json").read_text())
    *outer, key = path.split(".")
    for name in outer:
        inner = inner[name]
    inner[key] = value
    (folder / "stockade.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=cause):
        load(folder)


@pytest.mark.parametrize(
    ("file", "cause"), [("stockade.json", "not readable JSON"), ("model.safetensors", "cut short")]
)
def test_a_damaged_folder_is_explained(tmp_path, file, cause):
    folder = shutil.copytree(FORMAT_1, tmp_path / "model")
    (folder / file).write_bytes((folder / file).read_bytes()[:50])
    with pytest.raises(InputError, match=cause):
        load(folder)


def test_a_guarded_format_1_folder_still_opens():
    pixels = (torch.arange(2 * 3 * 8 * 8) * 37 % 256 / 255).view(2, 3, 8, 8)
    columns = [[-1.2589, 2.6905, -1.9783, 2.2439, 1.2487, 29.954], [1.9367, -1.1147, -1.7016, 2.3435, 0.91265, 81.653]]
    model = load(FORMAT_1.with_name("guarded_1"))  # never regenerate it either
    torch.testing.assert_close(model.pipeline.columns(pixels), torch.tensor(columns), atol=1e-3, rtol=1e-3)
