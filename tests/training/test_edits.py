import json

import pytest
import torch
import torch.nn.functional as F
from lessons import batch_of, same, shaded_images, weights_of
from torch import nn
from toys import Calls, linear, small_cnn

import stockade
from stockade import InputError, Linf, zoo
from stockade.attacks.pgd import Pgd
from stockade.commands.demonstration import SAMPLE
from stockade.core.classifier import Classifier
from stockade.core.features import find_sites, stage_ends
from stockade.core.model import Model
from stockade.core.problem import Problem
from stockade.files.data import read_images
from stockade.files.folder import save_model
from stockade.training.edits import apply_edit, told_labels
from stockade.training.edits.denoising import Denoiser, FeatureDenoising
from stockade.training.edits.smooth import SmoothAt
from stockade.training.edits.suppression import Cas
from stockade.training.objectives.ensembles import Dverge

PIXELS, LABELS = shaded_images(6)
KINDS = ["gaussian", "dot", "bilateral-gaussian", "bilateral-dot", "mean", "median"]


def edited(edit, network=None):
    torch.manual_seed(0)
    model = Model(network or small_cnn())
    apply_edit(edit, model, PIXELS)
    return model


def resnet(name="resnet20"):
    return zoo.build(name, channels=3, size=(8, 8), classes=5).eval()


def test_stages_end_on_the_trunk_and_never_inside_a_branch():
    sites = find_sites(resnet(), PIXELS)
    assert [site.name for site in stage_ends(sites)] == ["stages.0", "stages.1", "stages", "head"]
    assert not any(site.on_trunk for site in sites if "residual" in site.name)


@pytest.mark.parametrize("kind", KINDS)
def test_denoising_starts_as_the_identity_and_can_learn(kind):
    network = resnet()
    model = edited(FeatureDenoising(kind=kind), network)
    assert len(model.edits[0].blocks) == 3
    assert torch.equal(model(PIXELS), network(PIXELS))
    model(PIXELS).sum().backward()
    assert all(block.norm.weight.grad.any() for block in model.edits[0].blocks)


def test_what_each_denoiser_computes():
    torch.manual_seed(0)
    features, flat, order = torch.rand(2, 4, 3, 5), torch.rand(2, 4, 1, 1).expand(-1, -1, 3, 5), torch.randperm(15)
    for kind in ("gaussian", "bilateral-gaussian", "mean", "median"):
        assert torch.allclose(Denoiser(4, kind).denoise(flat), flat, atol=1e-6)
    for kind in ("gaussian", "dot"):
        denoise = Denoiser(4, kind).denoise
        shuffled = denoise(features.flatten(2)[..., order].view_as(features))
        assert torch.allclose(shuffled.flatten(2), denoise(features).flatten(2)[..., order], atol=1e-6)
    values, window = features.flatten(2), features[..., :3].flatten(2)
    expected = torch.einsum("nci,ncj,ndj->ndi", values, values, values) / 15
    assert torch.allclose(Denoiser(4, "dot").denoise(features).flatten(2), expected, atol=1e-6)
    expected = torch.einsum("nc,ncj,ndj->nd", features[..., 1, 1], window, window) / 9
    assert torch.allclose(Denoiser(4, "bilateral-dot").denoise(features)[..., 1, 1], expected, atol=1e-6)
    assert not Denoiser(1, "median").denoise(F.pad(torch.ones(1, 1, 1, 1), (2, 2, 2, 2))).any()


def in_place(network, pixels):
    features = network(pixels)
    features.relu_()
    return features


@pytest.mark.parametrize(
    "rectify", [lambda n, x: F.relu(n(x)), lambda n, x: n(x).relu(), lambda n, x: nn.ReLU(True)(n(x)), in_place]
)
def test_smooth_at_reaches_every_way_of_writing_relu(rectify):
    network = Calls(linear(torch.zeros(2, 192).index_fill(1, torch.tensor(0), 1), [1, -1]), rectify)
    before, model, black = weights_of(network), edited(SmoothAt(), network), torch.zeros(1, 3, 8, 8, requires_grad=True)
    assert model(black)[0].tolist() == pytest.approx([0.731059, -0.268941], abs=1e-6)
    (slope,) = torch.autograd.grad(model(black)[0, 0], black, create_graph=True)
    assert torch.autograd.grad(slope.sum(), black)[0].any()
    assert same(before, weights_of(network))
    assert network(black)[0].tolist() == [1, 0]


def test_an_edit_with_no_place_is_refused():
    for edit in (SmoothAt(), Cas(), FeatureDenoising()):
        with pytest.raises(InputError, match=r"runs none|no feature map"):
            edited(edit, linear(torch.ones(2, 192), [0, 0]))
    with pytest.raises(InputError, match="gives no feature map"):
        edited(Cas(layers="nowhere"))


def test_cas_scales_channels_by_the_label_in_training_and_by_its_own_answer_afterwards():
    network = resnet()
    model = edited(Cas(), network)
    assert model.edits[0].places == ["stages.2.1", "stages"]
    answers = []
    for training in (False, True):
        for labels in (LABELS, LABELS + 1):
            with told_labels(model.train(training), labels):
                answers.append(model(PIXELS))
    assert torch.equal(answers[0], answers[1])
    assert not torch.allclose(answers[2], answers[3])

    batch, logits = batch_of(PIXELS, LABELS, Linf(0)), model.eval()(PIXELS)
    heads = [F.cross_entropy(scores, LABELS) for _, scores in logits.heads]
    expected = F.cross_entropy(logits, LABELS) + 2 * sum(heads) / 2
    assert batch.cross_entropy(logits).mean().item() == pytest.approx(expected.item())
    assert batch.attack_loss(logits).mean().item() == pytest.approx(expected.item())
    for head in model.edits[0].heads:
        nn.init.ones_(head.weight)
    assert torch.equal(model(PIXELS), network(PIXELS))


def test_the_audit_attacks_the_choice_that_cas_hides():
    """The network's own logits have no gradient, and the head's choice is 0.05 away."""
    network = nn.Sequential(nn.Conv2d(3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network[0].load_state_dict(
        {"weight": torch.zeros(2, 3, 1, 1).index_fill(0, torch.tensor(0), 1 / 3), "bias": torch.tensor([0, 0.5])}
    )
    model = edited(Cas(layers="1"), network.eval())
    model.edits[0].heads[0].load_state_dict({"weight": torch.tensor([[1.0, 0], [0, 1]]), "bias": torch.zeros(2)})
    report = stockade.audit(model, (torch.full((4, 3, 8, 8), 0.55), torch.zeros(4, dtype=torch.long)), Linf(0.04))
    assert report.robust_correct == 4
    assert any("scores behind them" in check["detail"] for check in report.checks)
    assert stockade.audit(model, report.tally.images, Linf(0.051)).robust_correct == 0


@pytest.mark.parametrize("edit", [SmoothAt(activation="softplus"), FeatureDenoising(), Cas(), Dverge()], ids=repr)
def test_a_folder_restores_its_edits(edit, tmp_path):
    model = edited(edit)
    for weight in model.edits.parameters():
        weight.data += torch.rand_like(weight)
    save_model(model, tmp_path)
    opened = stockade.load(small_cnn(seed=1), weights=tmp_path, mean=0)
    assert torch.equal(opened(PIXELS), model(PIXELS))
    assert not torch.equal(opened(PIXELS), opened.network(PIXELS))
    assert opened.digest() == model.digest() != Model(model.network).digest()
    (tmp_path / "edits.safetensors").unlink()
    with pytest.raises(InputError, match="missing or damaged"):
        stockade.load(small_cnn(), weights=tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": "evil.py:Edit"}, "does not know"),
        ({"id": "pgd"}, "does not know"),
        ({"options": {"nothing": 1}}, "not usable"),
        ({"layout": {"2": 10**6}}, "do not fit"),
        ({"layout": {"elsewhere": 8}}, "lacks"),
    ],
)
def test_a_folders_edits_are_not_trusted(change, message, tmp_path):
    save_model(edited(FeatureDenoising()), tmp_path)
    record = json.loads((tmp_path / "stockade.json").read_text())
    record["edits"][0] |= change
    (tmp_path / "stockade.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=message):
        stockade.load(small_cnn(), weights=tmp_path)


def test_no_survivor_of_a_trained_cas_model_falls_to_an_attack_on_its_heads():
    threat, data = Linf(0.1), (SAMPLE / "train.npz", SAMPLE / "test.npz")
    options = {"method": "n-fgsm", "addons": ["cas"], "epochs": 2, "first": 2000, "batch_size": 32}
    report = stockade.train("small-cnn-8", data[0], threat, test_data=read_images(data[1], first=60), **options)
    survivors = report.audit.tally.images[report.audit.tally.robust()]
    problem = Problem.of(survivors.pixels(), survivors.labels, threat)
    assert len(problem) > 10
    for head in report.model.surrogates():
        points = Pgd(loss="margin", stop_early=False).perturb(Classifier(head), problem)
        assert torch.equal(report.model(points).argmax(1), problem.labels)
