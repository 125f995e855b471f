import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from toys import Calls, labelled_by, small_cnn

import stockade
from stockade.core.pooling import Tap, activation_maps, stretched

PIXELS = torch.rand(3, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def pooling_by_functions():
    layers = nn.ModuleList([nn.Conv2d(3, 6, 5, 4), nn.Linear(6, 4)])
    return Calls(layers, lambda net, x: net[1](F.avg_pool2d(F.silu(net[0](x)), 15).flatten(1))).eval()


@pytest.mark.parametrize("build", [pooling_by_functions, lambda: torchvision.models.resnet18().eval()])
def test_cam_averages_to_the_logit_and_is_grad_cam_but_for_a_factor(build):
    model = build()
    tap = Tap.find(model, PIXELS)
    classes, logits = torch.tensor([[0, 1], [2, 0], [3, 3]]), model(PIXELS)
    maps = activation_maps(model, tap, PIXELS, classes)
    bias = model.get_submodule(tap.head).bias
    assert tap.linear
    assert torch.allclose(maps.mean((2, 3)) + bias[classes], logits.gather(1, classes), atol=1e-4)
    by_gradient = activation_maps(model, Tap(tap.layer, tap.shape, pooled=True), PIXELS, classes)
    assert torch.allclose(by_gradient, maps.relu() / maps[0, 0].numel(), atol=1e-5)
    assert torch.allclose(activation_maps(model, tap, PIXELS[:1], classes[:1]), maps[:1], atol=1e-4)
    assert not any(weight.grad is not None for weight in model.parameters())
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


def test_pooling_beside_the_trunk_is_not_taken_for_the_last():
    def attend(net, x):
        maps = net[0](x)
        return net[1]((maps * maps.mean((2, 3), keepdim=True).sigmoid()).flatten(1))

    model = Calls(nn.ModuleList([nn.Conv2d(3, 6, 32, 32), nn.Linear(24, 4)]), attend)
    tap = Tap.find(model, PIXELS)
    assert (tap.pooled, tap.linear, tap.read(model, PIXELS).vector.shape) == (False, False, (3, 24))


def test_class_scores_and_single_cells_are_passed_over():
    assert Tap.find(torchvision.models.squeezenet1_1(num_classes=5), PIXELS).shape == (512, 3, 3)
    model = torchvision.models.resnet18()
    nn.utils.parametrizations.weight_norm(model.fc)
    assert [Tap.find(model, PIXELS[..., :32, :32], spatial=one).shape[1] for one in (False, True)] == [1, 2]


def test_maps_are_stretched_one_by_one():
    maps = stretched(torch.tensor([[[[1.0, 3]], [[0.7, 0.7]]]]), (1, 4))
    assert maps.flatten(1).tolist() == [[0, 0.25, 0.75, 1, 0, 0, 0, 0]]


@pytest.mark.parametrize("command", [stockade.attack, stockade.audit])
def test_the_report_shows_maps_for_the_answers_given(command):
    model = small_cnn()
    pixels, labels = labelled_by(model)
    report = command(model, (pixels, labels), stockade.Linf(0.1), addons=["cam:layer=3"])
    heat = report.activation_maps
    tap = Tap.find(model, pixels, "3")
    assert torch.allclose(heat.clean, activation_maps(model, tap, pixels[heat.indices], 1)[:, 0], atol=1e-6)
    assert not torch.allclose(heat.clean, heat.attacked)
    assert report.to_html().count("Where it looks") == 16
    assert "layer 3" in report.settings["cam"]
