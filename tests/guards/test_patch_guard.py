import itertools
from dataclasses import replace

import pytest
import torch
from backdoored import TEST, TRAIN, toy
from torch import nn

import stockade
from stockade.core.guarded import Context
from stockade.guards.patch_guard import Windows

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")


@pytest.mark.parametrize(("side", "proved"), [(1, True), (2, True), (3, False)])
def test_the_true_class_loses_two_windows(side, proved):
    grid = torch.tensor([1, 0.5]).view(1, 2, 1, 1).expand(1, 2, 4, 4)
    assert (Windows((side, side)).margins(grid, torch.tensor([0])) > 0).item() == proved


@pytest.mark.parametrize("windows", [Windows((2, 2)), Windows((1, 3), wraps=True)])
def test_no_values_in_one_window_change_a_certified_answer(windows):
    draws, shape = torch.Generator().manual_seed(0), (1, 12) if windows.wraps else (4, 5)
    grid = torch.rand(300, 3, *shape, generator=draws) * torch.tensor([1.8, 1, 1]).view(3, 1, 1)
    proved = windows.margins(grid, torch.zeros(300, dtype=torch.long)) > 0
    broken = torch.zeros(300, dtype=torch.bool)
    for top, left in itertools.product(range(shape[0] - windows.size[0] + 1), range(shape[1] - (not windows.wraps))):
        columns = torch.arange(left, left + windows.size[1]) % shape[1]
        for values in itertools.product((0, 0.7, 1000), repeat=3):
            changed = grid.clone()
            changed[:, :, top : top + windows.size[0], columns] = torch.tensor(values).float().view(3, 1, 1)
            broken |= windows.remainders(changed).argmax(1) != 0
    assert proved.sum() > 20
    assert broken.sum() > 20
    assert not (broken & proved).any()


def shoes(images):
    return replace(images, labels=torch.isin(images.labels, torch.tensor([5, 7, 9])).long(), class_names=None)


def bagnet():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 24, 7, 3), nn.BatchNorm2d(24), nn.ReLU(), nn.Conv2d(24, 32, 1), nn.ReLU()
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))
    return stockade.train(
        network, shoes(TRAIN), epochs=2, optimiser="adam", rate=0.02, test_data=shoes(TEST[:10])
    ).model


@pytest.mark.parametrize(("form", "window"), [("bands", (1, 6)), ("local", (3, 3))])
def test_a_patch_reaches_one_window_and_breaks_no_proof(form, window, tmp_path):
    bare, task = (bagnet(), shoes) if form == "local" else (toy(backdoored=False), lambda images: images)
    stockade.guard(bare, task(TRAIN[:800]), method=f"patch-guard:patch=3,form={form}", audited=0, out=tmp_path)
    model, images = stockade.load(bare.network, weights=tmp_path / "model").requires_grad_(False), task(TEST[:100])
    (guard,), pixels = model.guards, images.pixels()
    assert guard.method.windows(guard.state).size == window
    report = stockade.certify(model, images, out=tmp_path / "proof")
    assert report.clean_correct == (model(pixels).argmax(1) == images.labels).sum()
    assert 2 < report.certified_correct < report.clean_correct

    def evidence(points):
        return guard.method.evidence(points, Context(model.pipeline.bare(points), guard.state, points.device))

    for top, left in (0, 0), (12, 11), (25, 25), (7, 20):
        patched = pixels.clone()
        patched[:, :, top : top + 3, left : left + 3] = torch.rand(100, 1, 3, 3).round()
        reached = ((evidence(patched) - evidence(pixels)).abs().amax((0, 1)) > 1e-6).float()
        assert guard.method.windows(guard.state).sums(reached).max() == reached.sum() > 0
        assert torch.equal(model(patched).argmax(1)[report.certified], images.labels[report.certified])


def test_what_can_prove_nothing_is_refused():
    resnet = stockade.train("resnet8", TRAIN[:40], epochs=1, test_data=TEST[:2]).model
    for model, options, message in [
        (resnet, "form=local", "half of this network's last map"),
        (toy(), "form=local", "ends in an average"),
        (toy(), "patch=12", "half of the 28 bands"),
    ]:
        with pytest.raises(stockade.InputError, match=message):
            stockade.guard(model, TRAIN[:100], method=f"patch-guard:{options}", audited=0)
    stacked = stockade.guard(toy(), TRAIN[:100], method=["median-smoothing", "patch-guard"], audited=0).model
    with pytest.raises(stockade.InputError, match="No proof covers"):
        stockade.certify(stacked, TEST[:5])
