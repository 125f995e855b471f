import argparse
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from toys import small_cnn

from stockade.core.errors import InputError
from stockade.files.models import load

IMAGES = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
TRAINED = small_cnn(seed=1)
STATE = TRAINED.state_dict()


def prefixed(prefix):
    return {prefix + name: value for name, value in STATE.items()}


def saved(tmp_path, content, **options):
    torch.save(content, tmp_path / "weights.pt", **options)
    return tmp_path / "weights.pt"


def assert_loads(weights):
    assert torch.equal(load(small_cnn(), weights=weights)(IMAGES), TRAINED(IMAGES))


@pytest.mark.parametrize(
    "content",
    [
        STATE,
        prefixed("module."),
        prefixed("_module."),
        prefixed("_orig_mod.module."),
        {name.replace("3.", "3._orig_mod."): value for name, value in STATE.items()},
        prefixed("module.") | {"n_averaged": torch.tensor(3)},
        {name: value for name, value in STATE.items() if "num_batches" not in name},
        {"epoch": 3, "state_dict": prefixed("module."), "optimizer": {"state": {0: STATE}}},
        {"run": {"net": STATE}, "accuracy": torch.tensor(0.9), "loss": {"weight": torch.ones(5)}},
        {"model": STATE, "args": argparse.Namespace(out=Path("runs")), "best": np.float64(0.9), "curve": np.ones(3)},
    ],
)
def test_awkward_checkpoints_load(tmp_path, content):
    assert_loads(saved(tmp_path, content))


def test_the_format_from_before_zip_files_loads_only_where_pytorch_reads_it_safely(tmp_path):
    path = saved(tmp_path, STATE, _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(InputError, match=r"before PyTorch 1\.6"):
            assert_loads(path)
    else:
        assert_loads(path)


def test_the_content_decides_the_format_not_the_name(tmp_path):
    save_file(dict(STATE), tmp_path / "a.pt")
    torch.save(STATE, tmp_path / "b.safetensors")
    assert_loads(tmp_path / "a.pt")
    assert_loads(tmp_path / "b.safetensors")


def test_rival_state_dicts_need_a_choice(tmp_path):
    path = saved(tmp_path, {"model": small_cnn(seed=2).state_dict(), "ema": STATE})
    with pytest.raises(InputError, match=r"weights\.pt:model or .*weights\.pt:ema"):
        load(small_cnn(), weights=path)
    with pytest.raises(InputError, match="under: model, ema"):
        load(small_cnn(), weights=f"{path}:best")
    assert_loads(f"{path}:ema")


@pytest.mark.parametrize("content", [prefixed("model."), {"state_dict": prefixed("module.model.")}])
def test_the_advice_for_a_prefix_works(tmp_path, content):
    with pytest.raises(InputError) as caught:
        load(small_cnn(), weights=saved(tmp_path, content))
    assert_loads(re.search(r"--weights (\S+),", str(caught.value))[1])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({name: value for name, value in STATE.items() if name != "1.running_var"}, "1 missing .*running_var"),
        (STATE | {"normalise.mean": torch.ones(3)}, "1 left over .*normalise.mean"),
        (small_cnn(classes=7).state_dict(), "size mismatch for 8.weight"),
        (STATE | {"8.bias": torch.full((5,), torch.nan)}, "NaN or infinite"),
        (STATE | {"1.running_var": torch.full((8,), torch.inf)}, "NaN or infinite"),
        (STATE | {"8.bias": torch.ones(5, dtype=torch.int8)}, "quantised"),
        (TRAINED, "whole pickled model"),
        ([torch.ones(2)], "no state dict"),
        ({}, "no state dict"),
    ],
)
def test_weights_load_wholly_or_not_at_all(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        load(small_cnn(), weights=saved(tmp_path, content))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"Entry not found", "neither safetensors nor"),
    ],
)
def test_other_files_are_explained(tmp_path, content, cause):
    (tmp_path / "weights.pt").write_bytes(content)
    with pytest.raises(InputError, match=cause) as caught:
        load(small_cnn(), weights=tmp_path / "weights.pt")
    assert "weights_only" not in str(caught.value)


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("kept", [5, 100, -10])
def test_a_truncated_file_is_explained(tmp_path, save, kept):
    path = tmp_path / "weights"
    save(dict(STATE), path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match="cut short"):
        load(small_cnn(), weights=path)


def test_pickled_code_never_runs(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(InputError, match="could run code"):
        load(small_cnn(), weights=saved(tmp_path, {"state_dict": STATE, "extra": MakesAFile()}))
    assert not (tmp_path / "ran").exists()


def test_tied_weights_may_be_stored_once_but_must_agree(tmp_path):
    def pair(tied):
        network = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        if tied:
            network[1].weight = network[0].weight
        return network

    original = pair(tied=True)
    save_model(original, tmp_path / "once.safetensors")
    assert torch.equal(load(pair(True), weights=tmp_path / "once.safetensors").network[1].weight, original[1].weight)
    with pytest.raises(InputError, match="missing"):
        load(pair(False), weights=tmp_path / "once.safetensors")
    with pytest.raises(InputError, match="ties"):
        load(pair(True), weights=saved(tmp_path, pair(False).state_dict()))


def test_a_layer_that_is_really_called_module_loads(tmp_path):
    network = nn.ModuleDict({"module": small_cnn()})
    loaded = load(network, weights=saved(tmp_path, prefixed("module.")))
    assert torch.equal(loaded.network["module"](IMAGES), TRAINED(IMAGES))
