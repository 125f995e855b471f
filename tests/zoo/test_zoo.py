import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from stockade import zoo
from stockade.core.errors import InputError


@pytest.mark.parametrize("name", ["small-cnn", "small-cnn-8", "resnet20", "preact-resnet18", "wrn-10-1", "wrn-10-2"])
@pytest.mark.parametrize(("channels", "size", "classes"), [(1, (28, 28), 10), (4, (9, 47), 3), (3, (1, 2), 2)])
def test_any_shape_trains_in_either_memory_format(name, channels, size, classes):
    network = zoo.build(name, channels=channels, size=size, classes=classes)
    images = torch.rand(2, channels, *size)
    logits = network.eval()(images)
    assert logits.shape == (2, classes)

    network.to(memory_format=torch.channels_last)
    again = network(images.contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(again, logits, atol=1e-4, rtol=1e-4)
    again.sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


@pytest.mark.parametrize(
    ("name", "count"),
    [("resnet20", 269_722), ("resnet110", 1_727_962), ("preact-resnet18", 11_172_170), ("wrn-28-10", 36_479_194)],
)
def test_parameter_counts_are_those_of_the_standard_networks(name, count):
    with torch.device("meta"):
        network = zoo.build(name, channels=3, size=(32, 32), classes=10)
    assert sum(parameter.numel() for parameter in network.parameters()) == count


def test_small_cnn_stays_cheap():
    network = zoo.build("small-cnn", channels=1, size=(28, 28), classes=10).eval()
    with FlopCounterMode(display=False) as counter:
        network(torch.rand(1, 1, 28, 28))
    assert counter.get_total_flops() / 2 < 3e6


@pytest.mark.parametrize(
    ("name", "cause"),
    [("wrn-27-10", "depth"), ("wrn-28-999", "width"), ("small-cnn-0", "width"), ("resnet21", "Choose from")],
)
def test_bad_names_are_explained(name, cause):
    with pytest.raises(InputError, match=cause):
        zoo.build(name, channels=3, size=(32, 32), classes=10)
