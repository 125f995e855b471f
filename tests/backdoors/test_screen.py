import csv
import functools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backdoored import PATCH, TARGET, TEST, TRAIN, toy
from guarding import context_of
from lessons import CPU
from PIL import Image
from sklearn.metrics import roc_auc_score, silhouette_score
from toys import linear

import stockade
from stockade.backdoors.planting import BadNets, Blend, poison
from stockade.backdoors.screening.by_class import ActivationClustering, SpectralSignature, Spectre, principal_axes
from stockade.backdoors.screening.pool import Screening
from stockade.cli import main
from stockade.core import catalogue
from stockade.core.guarded import State
from stockade.core.images import Images
from stockade.files.data import read_images
from stockade.guards.trigger_tests import CognitiveDistillation, ScaleUp, Strip

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")
NONE = torch.zeros(0, 16)
INPUT_DETECTORS = ["strip:overlays=8", "scale-up", "cognitive-distillation"]


@functools.cache
def poisoned(backdoor=BadNets(target=TARGET, rate=0.015), count=2000):  # noqa: B008
    return poison(backdoor, TRAIN[:count], 10, 0, CPU, None)


def cloud(seed=0, count=1000):
    return torch.randn(count, 16, generator=torch.Generator().manual_seed(seed))


def top(scores, count=75):
    return scores.topk(count).indices


def test_spectral_signature_centres_and_ignores_rotation():
    points = cloud() + 100 * torch.eye(16)[1]
    points[:50, 0] += 8
    scores, _ = SpectralSignature().scores(points, NONE)
    assert (top(scores) < 50).sum() == 50
    turned, _ = SpectralSignature().scores(points @ torch.linalg.qr(cloud(1, 16))[0], NONE)
    assert torch.allclose(scores, turned, rtol=0.01, atol=0.02)


def test_more_features_than_images_give_the_same_direction():
    points = cloud(count=12)
    centred = points - points.mean(0)
    expected = (centred @ torch.linalg.svd(centred).Vh[0]).square()
    assert torch.allclose(SpectralSignature().scores(points, NONE)[0], expected, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_spectre_finds_what_a_wide_direction_hides(seed):
    torch.manual_seed(seed)
    points = cloud(seed)
    points[:, 0] *= 10
    points[:50, 1] += 8
    assert (top(Spectre(share=0.05, dimensions=16).scores(points, NONE)[0]) < 50).sum() == 50
    assert (top(Spectre(share=0.05).scores(points, NONE)[0]) < 50).sum() == 50
    assert (top(SpectralSignature().scores(points, NONE)[0]) < 50).sum() < 10


@pytest.mark.parametrize("seed", range(3))
def test_clustering_finds_the_smaller_blob_and_none_in_one(seed):
    torch.manual_seed(seed)
    points, method = cloud(), ActivationClustering()
    assert method.clusters(points).silhouette < method.silhouette
    points[:100, 3] += 10
    _, smaller, silhouette = replace(method, dimensions=16).clusters(points)
    assert torch.equal(smaller, torch.arange(1000) < 100)
    assert silhouette == pytest.approx(silhouette_score(points, smaller), abs=1e-3)


def test_strip_averages_entropies_of_sums():
    pixels, state = torch.full((3, 1, 1, 1), 0.3), State(overlays=torch.tensor([0.0, 0.4]).view(2, 1, 1, 1))
    uniform, step = linear([[0]] * 4, [0] * 4), linear([[0], [1e6]], [0, -5e5])
    assert Strip().score(pixels, context_of(uniform, state)).tolist() == pytest.approx([-np.log(4)] * 3)
    # The two overlays give sure but opposite answers, whose mean would be unsure.
    assert Strip().score(pixels, context_of(step, state)).tolist() == [0] * 3
    # Only the sum reaches 0.7, and not the mean.
    edge = Strip().score(pixels[:1], context_of(linear([[0], [100]], [0, -70]), state))
    assert edge.item() == pytest.approx(-np.log(2) / 2, abs=1e-3)


def test_scale_up_counts_the_factors_that_keep_the_answer():
    context = context_of(linear([[0] * 4, [0.25] * 4], [0, -0.4]))
    pixels = torch.tensor([[0.05] * 4, [0.5] * 4, [0, 1, 0, 0]]).view(3, 1, 2, 2)
    assert ScaleUp().consistency(pixels, context).tolist() == pytest.approx([0.6, 1, 1])


def test_cognitive_distillation_keeps_just_what_the_model_reads():
    weights = F.pad(torch.full((3, 3), 5.0), (1, 8, 1, 8)).flatten()
    context = context_of(linear([weights.tolist(), (-weights).tolist()], [0, 0]))
    (mask,) = CognitiveDistillation().masks(torch.ones(1, 1, 12, 12), context)[0]
    assert mask[1:4, 1:4].min() > 0.9
    assert mask[7:, 7:].max() < 0.1


class Overridden(torch.nn.Module):
    """The patch silences the rest of the image, as cognitive-distillation assumes. In the trained toy it does not."""

    def __init__(self):
        super().__init__()
        self.network = toy(backdoored=False).network

    def forward(self, pixels):
        match = (pixels * (2 * PATCH.pattern - PATCH.mask).to(pixels)).sum((1, 2, 3)) - PATCH.pattern.sum()
        return self.network(pixels).lerp(20 * torch.eye(10)[TARGET].to(pixels), torch.sigmoid(2 * match + 4)[:, None])


@pytest.mark.parametrize(("method", "model"), [(INPUT_DETECTORS[0], toy), (INPUT_DETECTORS[2], Overridden)])
def test_an_input_detector_ranks_triggered_images_first(method, model):
    others = TEST[TEST.labels != TARGET][:120].pixels()
    pixels = torch.cat([PATCH(others[:60]), others[60:]])
    report = stockade.screen(model(), pixels, method=method, trusted=TEST[500:600], false_alarms=0.05)
    assert roc_auc_score(np.arange(120) < 60, report.scores) > 0.9
    assert sum(index >= 60 for index in report.flagged) <= 9


def test_as_a_guard_strip_rejects_the_trigger(tmp_path):
    stockade.guard(toy(), TEST[:600], method=INPUT_DETECTORS[0], audited=0, out=tmp_path)
    guarded, pixels = stockade.load(toy().network, weights=tmp_path / "model"), TEST[600:700].pixels()
    assert guarded.rejects(pixels).float().mean() < 0.15 < 0.6 < guarded.rejects(PATCH(pixels)).float().mean()


@pytest.mark.parametrize("name", catalogue.ids("screener"))
def test_every_screener_ranks_the_poisons_first(name):
    data = poisoned()
    report = stockade.screen(toy(), data.images, method=name)
    assert roc_auc_score(np.isin(np.arange(2000), data.poisoned), report.scores) > 0.97
    assert np.isin(data.poisoned, report.flagged).mean() > 0.5
    assert len(report.kept) == 2000 - len(report.flagged)
    assert report.false_positive_basis in report.to_html().replace("&#39;", "'")


@pytest.mark.parametrize("method", ["auto-screen", "spectral-signature", "spectre", *INPUT_DETECTORS[:2]])
def test_clean_data_is_not_condemned(method):
    report = stockade.screen(toy(backdoored=False), TRAIN[:2000], method=method)
    assert len(report.flagged) <= (0 if method == "auto-screen" else 50)
    assert report.false_positive_rate <= 0.01


def test_with_few_classes_and_nothing_trusted_no_rate_is_claimed():
    report = stockade.screen(toy(backdoored=False), TRAIN[TRAIN.labels < 2], method="spectral-signature")
    assert report.false_positive_rate is None
    assert "in clean data" in report.finding


def test_the_papers_fixed_share_is_called_no_finding():
    report = stockade.screen(toy(backdoored=False), TRAIN[:1000], method="spectral-signature:always=true")
    assert len(report.flagged) == pytest.approx(150, abs=5)
    assert "15.0% of clean images too" in report.finding


@pytest.mark.slow
def test_reclassification_names_where_the_cluster_came_from():
    images = TRAIN[:1500]
    moved = (images.labels == 8).nonzero()[:40, 0]
    images = replace(images, labels=images.labels.index_fill(0, moved, 1))
    report = stockade.screen(toy(backdoored=False), images, method="activation-clustering:rule=reclassify")
    assert [(group["label"], group["source"]) for group in report.groups if group["label"] == 1] == [(1, 8)]
    assert np.isin(moved, report.flagged).mean() > 0.9


@pytest.mark.slow
def test_the_default_needs_no_model_and_finds_two_marks_at_once():
    first = poisoned(Blend(target=5, rate=0.02, alpha=0.1))
    second = poison(BadNets(target=TARGET, rate=0.02), first.images, 10, 1, CPU, None)
    report = stockade.screen(None, second.images)
    assert {group["label"] for group in report.groups} == {5, TARGET}
    assert len(set(report.flagged) ^ {*first.poisoned.tolist(), *second.poisoned.tolist()}) <= 6
    assert report.settings["trained_here"]


def test_near_copies_are_no_mark():
    images = TRAIN[:300]
    pixels = images.pixels().repeat(4, 1, 1, 1)
    pixels = (pixels + 0.02 * torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 1)
    assert not stockade.screen(toy(backdoored=False), (pixels, images.labels.repeat(4))).flagged


def test_a_mark_that_trusted_images_have_too_is_cleared():
    stamp = BadNets(target=TARGET, rate=0.03, dirty=False)
    data, trusted = poisoned(stamp).images, poison(stamp, TEST[:600], 10, 0, CPU, None).images
    assert len(stockade.screen(toy(), data, trusted=TEST[:600]).flagged) >= 60
    assert not stockade.screen(toy(), data, trusted=trusted).flagged


def test_indices_refer_to_the_whole_input():
    data = poisoned(BadNets(target=TARGET, rate=0.05))
    report = stockade.screen(toy(), (data.images.pixels(), data.images.labels), limit=1000)
    assert len(report.scores) == len(report.indices) == 1000
    assert set(report.flagged) == set(data.poisoned.tolist()) & set(report.indices)


@pytest.fixture
def photos(tmp_path):
    data = poisoned(BadNets(target=TARGET, rate=0.05), 600)
    for at, (pixels, label) in enumerate(zip(data.images.pixels(), data.images.labels.tolist(), strict=True)):
        path = tmp_path / "photos" / f"={label}<b>" / f"{'bad' if at in data.poisoned else 'good'}, {at}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels[0] * 255).round().byte().numpy()).save(path)
    return tmp_path / "photos"


def test_files_are_named_kept_and_never_touched(photos, tmp_path):
    before, out = {path: path.read_bytes() for path in photos.rglob("*.png")}, tmp_path / "out"
    assert main(["screen", "--data", str(photos), "--out", str(out)]) == 0
    assert {path: path.read_bytes() for path in photos.rglob("*") if path.is_file()} == before
    with (out / "scores.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 600
    assert all(row["file"].startswith("'=") and row["label"].startswith("'=") for row in rows)
    assert all(("bad" in row["file"]) == (row["flagged"] == "1") for row in rows)
    assert json.loads((out / "report.json").read_text())["flagged"] == [
        int(row["index"]) for row in rows if row["flagged"] == "1"
    ]
    assert ",=" not in (out / "keep.csv").read_text()
    assert "<b>/" not in (out / "report.html").read_text()
    assert Image.open(out / "suspects.png").width > 500
    kept = read_images(out / "keep.csv")
    assert len(kept) == 570
    assert kept.class_names[0] == "=0<b>"
    with pytest.raises(stockade.InputError, match="outside the data"):
        stockade.screen(None, out / "keep.csv", out=photos / "=0<b>")
    with pytest.raises(stockade.InputError, match="outside the data"):
        stockade.screen(toy(), photos, out=photos / "result")
    with pytest.raises(stockade.InputError, match="outside the data"):
        stockade.screen(toy(), out / "keep.csv", out=out, force=True)


def test_arrays_are_kept_as_a_file_that_train_reads(tmp_path):
    data = poisoned(BadNets(target=TARGET, rate=0.05), 600)
    stockade.screen(toy(), data.images, out=tmp_path)
    saved = np.load(tmp_path / "keep.npz")
    assert set(saved["indices"]) == set(range(600)) - set(data.poisoned.tolist())
    assert np.array_equal(saved["images"][..., 0], TRAIN.store[TRAIN.rows[saved["indices"]], 0])


def test_small_classes_are_reported_and_a_users_screener_runs():
    class Bright:
        def screen(self, pool):
            scores = pool.images.pixels().mean((1, 2, 3))
            return Screening(scores=scores, flagged=scores > 0.5, false_positive_rate=None, basis="a guess")

    images = TEST[(TEST.labels != 0) | (torch.arange(len(TEST)) < 20)][:300]
    report = stockade.screen(toy(), images, method=Bright())
    assert report.flagged == images.indices[images.pixels().mean((1, 2, 3)) > 0.5].tolist()
    assert "were not examined" in report.warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lid"}, "adversarial noise"),
        ({"false_alarms": 1}, "write 0.01"),
        ({"method": "spectre", "trusted": TEST[:30]}, "needs 100 trusted"),
        ({"model": None, "data": TEST[:50].pixels()}, "no labels"),
        ({"data": Images.of(TEST[:200].pixels(), TEST.labels[1:201])}, "what guessing gives"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(stockade.InputError, match=message):
        stockade.screen(**{"model": toy(), "data": TRAIN[:500]} | options)


@pytest.mark.parametrize("shape", [(50, 8), (8, 50), (400, 300), (300, 400)])
def test_principal_axes_are_those_of_an_svd(shape):
    points = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    overlaps = torch.linalg.svd(points).Vh[:3] @ principal_axes(points, 3)
    assert torch.allclose(overlaps.abs(), torch.eye(3).double(), atol=1e-6)
