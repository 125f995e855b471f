import pytest
import torch
import torch.nn.functional as F
import torchvision
from lessons import CPU
from torch import nn

from stockade import zoo
from stockade.core.errors import InputError
from stockade.core.model import Model
from stockade.privacy.clipping import Clipper, choose_clipper, clip_factors
from stockade.privacy.layerwise import Products
from stockade.privacy.norms import GroupNorm
from stockade.training.edits import apply_edit

SHAPE = 4, 9, 8


def ending(*layers):
    return nn.Sequential(*layers, nn.ReLU(inplace=True), nn.Flatten(), nn.LazyLinear(3))


def frozen_norm():
    layer = nn.BatchNorm2d(4)
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(4, 4, 1)

    def forward(self, features):
        return self.layer(self.layer(features).tanh())


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4, 1, 1))

    def forward(self, features):
        return features * self.scale


class Branching(Scaled):
    def forward(self, features):
        return features * self.scale if features.sum() > 0 else features


class Mixing(nn.Module):
    """Behind a scale that starts at zero, where a probe of the starting weights would miss it."""

    def __init__(self):
        super().__init__()
        self.layer, self.gate = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        nn.init.zeros_(self.gate.weight)

    def forward(self, features):
        inner = self.layer(features)
        return features + self.gate(inner * inner.mean(0))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


LAYERS = {
    "strided": (lambda: nn.Conv2d(4, 6, 3, stride=2, padding=(1, 0)), "layerwise"),
    "grouped": (lambda: nn.Conv2d(4, 8, (2, 3), dilation=2, groups=2, bias=False), "layerwise"),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect"), "layerwise"),
    "same": (lambda: nn.Conv2d(4, 5, (3, 5), padding="same", dilation=(2, 1)), "layerwise"),
    "few positions": (lambda: nn.Conv2d(4, 60, 7, stride=3, padding=1), "layerwise"),
    "sequence": (lambda: nn.Linear(8, 5), "layerwise"),
    "short sequence": (lambda: nn.Sequential(nn.Flatten(2), nn.Linear(72, 90)), "layerwise"),
    "group norm": (lambda: nn.GroupNorm(2, 4), "layerwise"),
    "layer norm": (lambda: nn.LayerNorm((9, 8)), "layerwise"),
    "frozen batch norm": (frozen_norm, "layerwise"),
    "shared": (Twice, "vmap"),
    "bare weight": (Scaled, "vmap"),
    "mixing": (Mixing, "vmap"),
    "batch's maximum": (lambda: Calling(lambda features: features / features.max()), "vmap"),
    "live batch norm": (lambda: nn.BatchNorm2d(4, track_running_stats=False), "vmap"),
    "branching": (Branching, "one at a time"),
}


def built(name):
    torch.manual_seed(0)
    model = ending(LAYERS[name][0]()).eval()
    model(torch.rand(2, *SHAPE))
    return model


def by_loop(model, records, labels, clip):
    total = 0
    for record, label in zip(records, labels, strict=True):
        loss = F.cross_entropy(model.eval()(record), label.expand(len(record)))
        parts = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts]).double()
        total = total + gradient / max(1, gradient.norm() / clip)
    return total.float()


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("name", LAYERS)
def test_the_clipped_sum_is_that_of_a_loop(name, copies):
    model = built(name)
    clipper, labels = choose_clipper(model, SHAPE, copies, CPU), torch.arange(7) % 3
    records = torch.rand(7, copies, *SHAPE) * torch.logspace(-2, 1, 7).view(-1, 1, 1, 1, 1)
    assert clipper.way == LAYERS[name][1]
    for clip in (0.01, 3, 1e6):
        assert error(clipper.of_batch(records, labels, clip), by_loop(model, records, labels, clip)) < 1e-4


@pytest.mark.parametrize("name", ["resnet8", "torchvision", "timm", "transformer"])
def test_stock_networks_need_no_edit(name):
    torch.manual_seed(0)
    network = {
        "resnet8": lambda: zoo.build(name, channels=3, size=(32, 32), classes=3),
        "torchvision": lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 3),
        "timm": lambda: pytest.importorskip("timm").create_model("test_efficientnet", num_classes=3),
        "transformer": lambda: pytest.importorskip("timm").create_model("test_vit", num_classes=3, img_size=32),
    }[name]()
    model, records, labels = Model(network), torch.rand(3, 1, 3, 32, 32), torch.arange(3)
    apply_edit(GroupNorm(), model, records[0])
    chosen = choose_clipper(model, (3, 32, 32), 1, CPU)
    assert chosen.way == ("vmap" if name == "transformer" else "layerwise")
    found = Clipper(model, chosen.way, 3).of_batch(records, labels, 0.1)
    assert error(found, by_loop(model, records, labels, 0.1)) < 1e-3
    assert torch.allclose(model.train()(records[:, 0])[:1], model(records[0]), atol=1e-4)


@pytest.mark.parametrize("name", [name for name, (_, way) in LAYERS.items() if way == "layerwise"])
def test_in_bfloat16_no_image_changes_the_sum_by_more_than_the_bound(name):
    clipper = Clipper(built(name), "layerwise", 4, bfloat16=True)
    records, labels = 30 * torch.randn(9, 1, *SHAPE), torch.arange(9) % 3
    with torch.autocast("cpu", torch.bfloat16):  # the caller's own must not reach the sums
        total = clipper.of_batch(records, labels, 0.5)
        changes = [total - clipper.of_batch(records[rest], labels[rest], 0.5) for rest in ~torch.eye(9, dtype=bool)]
    assert 0.499 < torch.stack(changes).double().norm(dim=1).max() <= 0.5


def test_cancelling_terms_never_make_a_norm_too_small():
    torch.manual_seed(0)
    inputs, slopes = torch.randn(200, 1, 50).repeat(1, 2, 1), torch.randn(200, 1, 40) * torch.tensor([[1e3], [-1e3]])
    part = Products(inputs + 1e-4 * torch.randn(200, 2, 50), slopes)
    assert (part.squares() >= (part.slopes.double().mT @ part.inputs.double()).square().sum((1, 2))).all()


def test_the_norm_is_clipped_and_not_its_square():
    norms = torch.tensor([0.0, 0.1, 0.5, 5])
    assert (norms * clip_factors(norms**2, 0.25)).tolist() == pytest.approx([0, 0.1, 0.25, 0.25], rel=1e-4)


def test_an_image_whose_gradient_is_not_finite_adds_nothing():
    clipper, records, labels = Clipper(built("strided"), "layerwise", 4), torch.rand(4, 1, *SHAPE), torch.arange(4) % 3
    expected = clipper.of_batch(records[1:], labels[1:], 1)
    records[0] = torch.inf
    assert torch.equal(clipper.of_batch(records, labels, 1), expected)
    assert not clipper.of_batch(records[:1], labels[:1], 1).any()


def test_dropout_that_stays_on_is_refused():
    with pytest.raises(InputError, match="draws random numbers"):
        choose_clipper(nn.Sequential(Calling(F.dropout), built("strided")), SHAPE, 1, CPU)


def test_a_layer_that_records_its_inputs_is_refused():
    model = nn.Sequential(torch.ao.quantization.MinMaxObserver(), built("strided"))
    with pytest.raises(InputError, match="keeps statistics"):
        choose_clipper(model, SHAPE, 1, CPU)
    model[0](torch.tensor([0.0, 1]))  # now only an unusual image moves it
    with pytest.raises(InputError, match="keeps statistics"):
        choose_clipper(model, SHAPE, 1, CPU).of_batch(torch.full((1, 1, *SHAPE), 2.0), torch.tensor([0]), 1)
