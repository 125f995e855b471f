import threading

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from toys import Calls, labelled_by, needs_torchscript, small_cnn

from stockade.core import tuning
from stockade.core.images import Images
from stockade.core.layers import Convolution
from stockade.core.model import Model
from stockade.core.subject import Subject


def prepared(model, pixels):
    return Subject.prepare(Model(model), Images.of(pixels, None), torch.device("cpu"))


def pretend_timings(monkeypatch, *seconds):
    trial, left = tuning._trial, iter(seconds)
    monkeypatch.setattr(tuning, "_trial", lambda model, probe, timed: (trial(model, probe, False)[0], next(left)))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")


def slope(classifier, pixels):
    return classifier.slope(pixels, lambda logits, _: logits[:, 0])


@given(*[st.integers(1, 5)] * 3, st.integers(0, 3), st.integers(5, 12), st.integers(5, 12), st.integers(1, 4))
def test_the_fast_convolution_has_the_same_gradient(tall, wide, stride, padding, height, width, channels):
    conv, pixels = nn.Conv2d(channels, 3, (tall, wide), stride, padding), torch.rand(2, channels, height, width)
    layers = conv, Convolution(conv, None, torch.float32)
    expected, found = (torch.autograd.grad(layer(pixels.requires_grad_()).sin().sum(), pixels)[0] for layer in layers)
    assert torch.allclose(found, expected, atol=1e-5)


class Awkward(nn.Module):
    """Its first convolution feeds a shortcut as well as a batch norm, and it calls `view` on a feature map."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1, bias=False)
        self.shared, self.sole, self.head = nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.Linear(256, 5)

    def forward(self, x):
        x = self.first(x)
        x = x + self.sole(self.second(self.shared(x).relu()))
        return self.head(x.view(len(x), self.second.out_channels * 64))


def test_folds_only_what_it_may_and_copes_with_view():
    model, pixels = Awkward(), torch.rand(16, 3, 8, 8)
    model(pixels * 5)
    subject = prepared(model.eval(), pixels)
    assert tuning.Anatomy.of(model, pixels).folds == {"second": "sole"}
    assert subject.levers == ("channels last", "folded batch norm")
    for found, expected in zip(slope(subject.tuned, pixels), slope(subject.original, pixels), strict=True):
        assert torch.allclose(found, expected, atol=1e-5)


def test_a_stock_resnet_takes_every_lever(monkeypatch):
    pretend_timings(monkeypatch, 1.0, 1.0, 1.0)
    torch.manual_seed(0)
    model, pixels = torchvision.models.resnet18().eval(), torch.rand(2, 3, 32, 32)
    subject = prepared(model, pixels)
    assert subject.levers == ("channels last", "folded batch norm", "bfloat16")
    assert subject.tuned.rough(pixels).dtype == torch.float32
    assert torch.allclose(subject.tuned.rough(pixels), model(pixels), atol=0.1)


def test_bfloat16_is_not_tried_where_it_is_emulated(monkeypatch):
    pretend_timings(monkeypatch, 1.0, 1.0, 1.0)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert "bfloat16" not in prepared(torchvision.models.resnet18().eval(), torch.rand(2, 3, 32, 32)).levers


def test_a_slower_lever_is_dropped(monkeypatch):
    pretend_timings(monkeypatch, 1.0, 0.5, 2.0)
    subject = prepared(torchvision.models.resnet18().eval(), torch.rand(2, 3, 32, 32))
    assert subject.levers == ("channels last", "folded batch norm")
    assert subject.tuned.rough is subject.tuned


def test_a_copy_that_disagrees_is_dropped():
    model = small_cnn()
    model[0].register_forward_hook(lambda layer, inputs, output: output * 2)  # so that folding changes the function
    model[1].register_forward_pre_hook(lambda layer, inputs: None)
    biased = Calls(model, lambda network, x: network(x) + 100 * network[0](x)[:, :5, 0, 0].is_contiguous())
    pixels = labelled_by(model)[0]
    for candidate in (model, biased):
        subject = prepared(candidate, pixels)
        assert torch.allclose(subject.tuned(pixels), candidate(pixels), atol=1e-4)
    layout = Calls(model, lambda network, x: network(x) + network[0](x).is_contiguous())
    assert prepared(layout, pixels).levers == ()


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["locked", pytest.param("scripted", marks=needs_torchscript)])
def test_models_that_cannot_be_copied_or_hooked_still_work(kind):
    model, pixels = small_cnn(), torch.rand(4, 3, 8, 8)
    if kind == "locked":
        model.lock = threading.Lock()
    subject = prepared(model if kind == "locked" else torch.jit.script(model), pixels)
    assert subject.gradient_error is None
    assert slope(subject.tuned, pixels).gradient.any()
