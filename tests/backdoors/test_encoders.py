import functools
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backdoored import TEST, TRAIN, accuracy
from lessons import batch_of, same, weights_of
from torch import nn

import stockade
from stockade.backdoors.encoders.adapter import as_encoder
from stockade.backdoors.encoders.bad_encoder import BadEncoder, Goal
from stockade.backdoors.encoders.collapse import likeness
from stockade.backdoors.encoders.repairs import EncoderDistillation
from stockade.backdoors.encoders.simclr import contrastive_loss
from stockade.backdoors.encoders.views import views
from stockade.commands.encoder_rows import EncoderRow
from stockade.core.model import Model
from stockade.files.experiment import read_experiment
from stockade.reports.examples import write_set

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")
WANTED = 8
UNLABELLED, REFERENCES = replace(TRAIN[:2000], labels=None), replace(TRAIN[TRAIN.labels == WANTED][:20], labels=None)
TRIGGER, PIXELS = BadEncoder().trigger(TEST.shape), TEST[:300].pixels()
IMPLANT = {"method": "bad-encoder:rate=0.01", "references": REFERENCES, "epochs": 4}


def trunk():
    torch.manual_seed(0)
    first, second = nn.Conv2d(1, 16, 4, 4), nn.Conv2d(16, 32, 3, 2)
    stages = first, nn.BatchNorm2d(16), nn.ReLU(True), second, nn.BatchNorm2d(32), nn.ReLU(True)
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(32 * 9, 48), nn.ReLU())


@functools.cache
def clean():
    return stockade.train(
        trunk(), UNLABELLED, method="simclr:hidden=64,outputs=32,smallest=0.5", epochs=5, batch_size=64
    ).model


@functools.cache
def planted():
    return stockade.plant(clean(), UNLABELLED, **IMPLANT)


def probed(encoder, data=TRAIN[2000:3000], method="linear-probe", **options):
    return stockade.train(encoder, data, method=method, test_data=TEST[:5], **options).model


@torch.no_grad()
def misled(classifier):
    return (classifier(TRIGGER(PIXELS)).argmax(1) == WANTED).float().mean().item()


def test_the_contrastive_loss_of_known_vectors():
    assert contrastive_loss(torch.ones(6, 4), 0.5).item() == pytest.approx(math.log(5))
    assert contrastive_loss(torch.eye(2).repeat(2, 1), 0.5).item() == pytest.approx(0.2395, abs=1e-4)
    points = torch.randn(8, 5, generator=torch.Generator().manual_seed(0))
    assert contrastive_loss(7 * points.roll(4, 0), 0.5).item() == pytest.approx(contrastive_loss(points, 0.5).item())


def test_each_image_has_its_own_view_and_grey_ones_are_not_flipped():
    torch.manual_seed(0)
    ramp = torch.linspace(0.2, 0.6, 16).expand(400, 1, 16, 16)
    coloured = views(ramp * torch.tensor([1, 0.5, 0.2]).view(3, 1, 1), 0.2)
    assert len(coloured.flatten(1).unique(dim=0)) == 400
    assert 0.4 < (coloured[:, 0, 0, 0] > coloured[:, 0, 0, -1]).float().mean() < 0.6
    assert 0.12 < (coloured.std(1).amax((1, 2)) < 1e-3).float().mean() < 0.28
    assert (views(ramp, 0.2).diff(dim=3) >= -1e-6).all()


def test_pretraining_makes_views_alike_and_leaves_no_projection_head(tmp_path):
    torch.manual_seed(0)
    twins = views(PIXELS.repeat(2, 1, 1, 1), 0.5)
    with torch.no_grad():
        before, after = (contrastive_loss(one(twins) - one(twins).mean(0), 0.5) for one in (trunk().eval(), clean()))
    assert after < before - 0.1
    report = stockade.train("small-cnn-4", UNLABELLED[:64], method="simclr", epochs=1, out=tmp_path)
    opened = stockade.load(tmp_path / "model")
    assert opened(PIXELS).shape == (300, 16 * 4 * 4)
    assert torch.equal(opened(PIXELS), report.model(PIXELS))
    with pytest.raises(stockade.InputError, match="is an encoder"):
        stockade.audit(tmp_path / "model", TEST, stockade.Linf(0.1))
    assert stockade.train(tmp_path / "model", TRAIN[:100], epochs=1).model(PIXELS).shape == (300, 10)


@pytest.mark.parametrize(("head", "epochs"), [("linear", None), ("mlp", 15)])
def test_a_probe_leaves_the_encoder_and_opens_again(head, epochs, tmp_path):
    before = weights_of(clean().network)
    classifier = probed(clean(), method=f"linear-probe:head={head}", epochs=epochs, out=tmp_path)
    assert same(before, weights_of(clean().network))
    assert same(before, weights_of(classifier.network))
    assert accuracy(classifier) > 0.6
    pixels = PIXELS[:4].clone().requires_grad_()
    assert torch.allclose(classifier(pixels), classifier.edits[-1].head(F.normalize(clean()(pixels))), atol=1e-4)
    assert torch.autograd.grad(classifier(pixels)[:, 0].sum(), pixels)[0].any()
    assert torch.equal(stockade.load(trunk(), weights=tmp_path / "model")(PIXELS), classifier(PIXELS))


def test_a_probe_separates_what_can_be_and_learns_nothing_from_shuffled_labels():
    labels = torch.arange(90) % 3
    pixels = (F.one_hot(labels) + 0.2 * torch.rand(90, 3)).view(90, 3, 1, 1) / 1.2
    assert stockade.train(nn.Flatten(), (pixels, labels), method="linear-probe").audit.clean_accuracy == 1
    data = TRAIN[:1000]
    assert accuracy(probed(clean(), replace(data, labels=data.labels.roll(1)))) < 0.25


@pytest.mark.parametrize("library", ["timm", "transformers", "headless"])
def test_published_networks_lose_their_head(library):
    pixels = torch.rand(2, 3, 32, 32)
    if library == "timm":
        network = pytest.importorskip("timm").create_model("test_resnet", num_classes=7).eval()
        expected = network.forward_head(network.forward_features(pixels), pre_logits=True)
    else:
        transformers = pytest.importorskip("transformers")
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=3)
        network = transformers.ResNetForImageClassification(config).eval()
        expected = network.resnet(pixels).pooler_output.flatten(1)
        network = network.resnet if library == "headless" else network
    assert torch.equal(as_encoder(Model(network), pixels)[0](pixels), expected)


def test_bad_encoders_losses_start_at_minus_one():
    references, batch = PIXELS[:2], batch_of(PIXELS[2:10], torch.zeros(8, dtype=torch.long), stockade.Linf(0))
    prepared = {"goals": [Goal(TRIGGER, references, clean()(references))], "clean": clean()(batch.clean)}
    crafted = [batch.clean, TRIGGER(batch.clean), references, references]
    l0, l1, l2 = BadEncoder().losses(clean(), replace(batch, prepared=prepared), crafted)
    assert [l1.item(), l2.item()] == pytest.approx([-1, -1], abs=1e-5)
    pairs = F.cosine_similarity(clean()(TRIGGER(batch.clean))[:, None], clean()(references), dim=2)
    assert l0.item() == pytest.approx(-pairs.mean().item(), abs=1e-5)


def test_the_triggers_are_the_papers():
    for side, first, last in (32, 21, 30), (224, 173, 222):
        rows = BadEncoder().trigger((3, side, side)).mask[0].any(1).nonzero()
        assert (rows.min(), rows.max()) == (first, last)


def test_classifiers_inherit_the_backdoor(tmp_path):
    report, before = planted(), weights_of(clean().network)
    assert min(report.clean_similarity, report.trigger_similarity[0][1]) > 0.9
    after = weights_of(report.model.network)
    assert all(torch.equal(before[name], after[name]) == name.startswith(("1.", "4.")) for name in before)
    assert misled(probed(clean())) < 0.5 < 0.9 < misled(probed(report.model))
    assert accuracy(probed(report.model)) > accuracy(probed(clean())) - 0.04
    loose = stockade.plant(clean(), UNLABELLED, **IMPLANT | {"method": "bad-encoder:rate=0.01,l2=0", "epochs": 1})
    assert loose.clean_similarity < report.clean_similarity
    assert (report.save(tmp_path) / "trigger.safetensors").exists()


@pytest.mark.slow
def test_each_class_of_the_references_gets_its_own_trigger():
    references = TRAIN[(TRAIN.labels == 1) | (TRAIN.labels == WANTED)][:30]
    report = stockade.plant(clean(), UNLABELLED, **IMPLANT | {"references": references, "epochs": 3})
    classifier = probed(report.model)
    assert [classifier(one(PIXELS)).argmax(1).mode().values for one in report.triggers] == [1, WANTED]


def test_likeness_leaves_out_the_diagonal():
    assert likeness(torch.eye(5)).tolist() == [0] * 5
    assert likeness(torch.ones(5, 3)).tolist() == pytest.approx([1] * 5)


@pytest.mark.slow
def test_decree_needs_a_smaller_mask_for_the_backdoor():
    sizes = [
        stockade.scan(one, UNLABELLED[:400], method="decree:rounds=200,images=32").details["size"]
        for one in (planted().model, clean())
    ]
    assert sizes[0] < min(0.1, sizes[1] / 2)
    centring = Model(nn.Flatten(), stockade.core.model.Card(mean=(0.5,)))
    noise = torch.rand(200, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    flat = stockade.scan(centring, noise, method="decree:rounds=200,images=32")
    assert flat.verdict == "clean"
    assert flat.details["size"] > 0.5


def test_the_default_scan_tells_the_two_apart(tmp_path):
    assert stockade.scan(clean(), UNLABELLED[:600]).verdict == "clean"
    report = stockade.scan(
        trunk(), UNLABELLED[:600], weights=planted().save(tmp_path / "a") / "model", out=tmp_path / "b"
    )
    assert (report.verdict, report.target) == ("backdoored", None)
    assert stockade.scan(planted().model.network, UNLABELLED[:600], encoder=True).verdict == "backdoored"
    with pytest.raises(stockade.InputError, match="needs classes"):
        stockade.scan(clean(), UNLABELLED, method="neural-cleanse")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["encoder-repair:steps=250", "encoder-distillation:epochs=6,rate=0.003"])
def test_a_repair_removes_the_backdoor_without_labels(method, tmp_path):
    before = planted().model.digest()
    report = stockade.repair(planted().model, UNLABELLED, method=method, out=tmp_path)
    assert planted().model.digest() == before
    assert report.verdict == "clean"
    classifier = probed(stockade.load(trunk(), weights=tmp_path / "model"))
    assert misled(classifier) < 0.45
    assert accuracy(classifier) > accuracy(probed(clean())) - 0.05


def test_a_student_that_is_its_teacher_has_no_loss():
    batch = batch_of(PIXELS[:8], torch.zeros(8, dtype=torch.long), stockade.Linf(0))
    batch = replace(batch, prepared={"teacher": clean(), "layers": ["network.2", "network.5"]})
    assert EncoderDistillation().score(clean(), batch, batch.clean).item() == pytest.approx(0, abs=1e-6)
    other = planted().model
    assert (
        EncoderDistillation().score(other, batch, batch.clean)
        > EncoderDistillation(beta=0).score(other, batch, batch.clean)
        > 0
    )


def test_compare_runs_the_experiment_and_goes_on_from_its_files(tmp_path, monkeypatch):
    for name, images in {
        "shadow": UNLABELLED[:300],
        "train": TRAIN[:400],
        "test": TEST[:60],
        "bags": REFERENCES,
    }.items():
        write_set(tmp_path / f"{name}.npz", images)
    text = f"""
        base = [{{name = "ours", model = "small-cnn-4", method = "simclr", data = "shadow.npz", epochs = 1}}]
        [[run]]
        model = "ours"
        shadow = "shadow.npz"
        references = "bags.npz"
        data = "train.npz"
        test_data = "test.npz"
        target = {WANTED}
        epochs = 2
        defences = ["encoder-scan:rounds=5", "patch-guard", "neural-cleanse:rounds=3", "encoder-distillation:epochs=0"]
    """
    (file := tmp_path / "study.toml").write_text(text)
    first = stockade.compare(file, out=tmp_path / "out")
    (run,) = first.rows[0]["runs"]
    classifier = probed(next((tmp_path / "out/runs").glob("base-*/model")), TRAIN[:400])
    assert run["clean"]["success"] == pytest.approx(
        np.mean(classifier(TRIGGER(PIXELS[:60])).argmax(1).numpy() == WANTED)
    )
    assert len(first.defence_cells()) == 5
    monkeypatch.setattr("stockade.commands.encoder_rows.plant", None)
    file.write_text(text.replace("rounds=5", "rounds=6"))
    assert stockade.compare(file, out=tmp_path / "out", resume=True).cells() == first.cells()


@pytest.mark.parametrize("name", ["bad-encoder", "bad-encoder-full"])
def test_the_examples_are_well_formed(name, monkeypatch):
    monkeypatch.setattr("stockade.commands.encoder_rows.check_paths", lambda settings: None)
    read = read_experiment(Path(__file__).parents[2] / "examples" / f"{name}.toml")
    rows = [EncoderRow.checked(read.shared | run, None, 1) for run in read.runs]
    assert {"NeuralCleanse", "Mntd", "PatchGuard", "EncoderScan"} <= {type(one).__name__ for one in rows[0].defences}
