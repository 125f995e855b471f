import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from toys import small_cnn

from stockade.core.errors import InputError
from stockade.core.model import Framing
from stockade.files.models import Task, load

IMAGES = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
USER_FILE = """
import torch
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Dropout(), nn.Linear(192, 3))

def seeded():
    torch.manual_seed(7)
    return Net()

def needs_arguments(width):
    return Net()

def forgets_to_return():
    Net()
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "nets.py").write_text(USER_FILE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def test_a_module_is_wrapped_as_it_is():
    network = small_cnn().train()
    model = load(network)
    assert model.network is network
    assert all(layer.training for layer in network.modules())
    assert model.card.notes == ()
    assert load(model) is model


def test_importing_leaves_the_model_libraries_alone():
    code = "import sys, stockade.files.models; assert not {'timm', 'torchvision', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_second_normalisation_replaces_the_first():
    network = small_cnn()
    first = load(network, mean=0.5, std=0.25)
    second = load(first, mean=[0.25, 0.5, 0.75])
    torch.testing.assert_close(second(IMAGES), network((IMAGES - torch.tensor([0.25, 0.5, 0.75]).view(3, 1, 1)) * 4))
    torch.testing.assert_close(first(IMAGES), network((IMAGES - 0.5) * 4))
    assert "replaced" in second.card.notes[0]
    assert load(first, mean=0.5, std=0.25) is first


def test_a_normalisation_inside_the_network_is_noted():
    nested = nn.Sequential(load(small_cnn(), mean=0.5))
    assert "twice" in load(nested, mean=0.5).card.notes[0]
    assert load(small_cnn(), mean=0.5).card.notes == ()


@pytest.mark.parametrize("mean", [(0.5, 0.25), "0.5, 1/4", np.array([0.5, 0.25]), torch.tensor([[0.5], [0.25]])])
def test_a_mean_comes_in_any_form(mean):
    assert load(small_cnn(), mean=mean).card.mean == (0.5, 0.25)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"std": 0}, "above 0"),
        ({"std": [0.2, -0.2, 0.2]}, "above 0"),
        ({"mean": 127.5}, r"Divide it by 255: 0\.5"),
        ({"std": [58.4, 57.1, 57.4]}, "0 to 255"),
        ({"mean": float("nan")}, "must be a number"),
        ({"mean": []}, "must be a number"),
        ({"mean": ["a"]}, "must be a number"),
        ({"mean": [0.5, 0.5]}, "takes 3 channel"),
        ({"weights": {}}, "must be a path"),
        ({"weights": "no/such/weights.pt"}, "no weights file"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        load("small-cnn", fresh_for=Task((3, 8, 8), 2), **options)


def test_logits_are_chosen_by_position():
    class TwoOutputs(nn.Module):
        def forward(self, images):
            return images.mean((2, 3)), images.amax((2, 3))

    assert torch.equal(load(TwoOutputs(), logits=0)(IMAGES), IMAGES.mean((2, 3)))
    assert torch.equal(load(TwoOutputs(), logits=1)(IMAGES), IMAGES.amax((2, 3)))


def test_a_factory_loads_in_eval_mode_with_gradients(here):
    original = load("nets.py:seeded")
    assert "No --weights" in original.card.notes[0]
    torch.save(original.network.state_dict(), "weights.pt")
    with torch.inference_mode():
        model = load("nets.py:Net", weights="weights.pt")
    assert torch.equal(model(IMAGES), original(IMAGES))
    model(IMAGES.clone().requires_grad_()).sum().backward()
    assert "No mean or std" in model.card.notes[0]
    assert load(model, mean=0, std=1).card.notes == ()


def test_loading_leaves_the_random_state_alone(here):
    before = torch.get_rng_state()
    load("nets.py:seeded")
    assert torch.equal(torch.get_rng_state(), before)


def test_fresh_weights_follow_the_callers_seed():
    def fresh(seed):
        torch.manual_seed(seed)
        return load("small-cnn", fresh_for=Task((1, 12, 20), 3))

    assert fresh(0).digest() == fresh(0).digest() != fresh(1).digest()
    assert (fresh(0).card.channels, fresh(0).card.framing) == (1, Framing(size=(12, 20)))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *(("small-cnn", (2, *size)) for size in [(28, 28), (32, 32), (5, 70), (44, 24), (16, 4), (1, 1), (8, 8)]),
        ("resnet20", (1, 9, 9)),
        ("wrn-10-1", (4, 9, 9)),
    ],
)
def test_a_built_in_takes_its_shape_from_the_weights(tmp_path, name, shape):
    original = load(name, fresh_for=Task(shape, 7))
    torch.save(original.network.state_dict(), tmp_path / "weights.pt")
    images = torch.rand(2, *shape)
    model = load(name, weights=tmp_path / "weights.pt")
    assert torch.equal(model(images), original(images))
    assert model.card.channels == shape[0]


def test_a_built_in_refuses_foreign_weights(tmp_path):
    torch.save(small_cnn().state_dict(), tmp_path / "weights.pt")
    with pytest.raises(InputError, match="not weights of stockade's built-in resnet20"):
        load("resnet20", weights=tmp_path / "weights.pt")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("resnet20", "untrained"),
        ("resnet21", "no folder or model"),
        ("runs/modle", "no folder or model"),
        ("./rnus/model", "no folder or model"),
        ("runs", "Did you mean runs/model"),
        ("nets.py", r"nets\.py:factory"),
        ("nest.py:Net", "no Python file"),
        ("nets.py:needs_arguments", "no arguments"),
        ("nets.py:forgets_to_return", "NoneType"),
        ("runs/model/stockade.json", "as --weights"),
        (None, "not a NoneType"),
    ],
)
def test_bad_names_are_explained(here, name, cause):
    (here / "runs/model").mkdir(parents=True)
    (here / "runs/model/stockade.json").touch()
    with pytest.raises(InputError, match=cause):
        load(name)
