from dataclasses import replace

import pytest
import torch
from guarding import victim
from lessons import CPU, shaded_images
from owned import OTHER, OWN, Constant, key, marked, owner, permuted, references, suspect, trained
from torch import nn

import stockade
from stockade.commands.owners import owner_of
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.files.keys import read_key, write_key
from stockade.ownership.commitment import commitment_to
from stockade.ownership.default import AutoMark
from stockade.ownership.ewe import entanglement, soft_nearest_neighbours
from stockade.ownership.outputs import OutputWatermark, correlation
from stockade.ownership.roles import Accused
from stockade.ownership.triggers import FrontierStitching, TriggerSet

UCHIDA, DEEPSIGNS = ("uchida:steps=100", "cnn"), ("deepsigns:steps=150", "mlp")


def with_wrong_keys(report, model, count):
    accused, secret = suspect(model), report.key
    return [secret.method.verify(accused, replace(secret, key=key(number + 1))) for number in range(count)]


def test_uchida_is_read_from_the_mean_over_output_filters():
    report = marked(*UCHIDA)
    found = stockade.verify(report.model, key=report.key)
    assert (found.verdict, found.value, found.p_value) == ("copy", 0, pytest.approx(2.0**-64, abs=0))
    assert report.accuracy_after > report.accuracy_before - 0.01
    assert sum(one.value for one in with_wrong_keys(report, report.model, 1000)) / 1000 == pytest.approx(0.5, abs=0.01)
    assert report.key.layout["layer"] == "network.3"
    shuffled = permuted(report.model, 0, 3)
    assert torch.allclose(shuffled(OTHER[:9].pixels()), report.model(OTHER[:9].pixels()), atol=1e-4)
    assert stockade.verify(shuffled, key=report.key).verdict == "independent"
    shuffled.load_state_dict(report.model.state_dict())
    shuffled.network[3].weight.copy_(shuffled.network[3].weight.flip(0))
    assert stockade.verify(shuffled, key=report.key).value == 0


def test_a_white_box_mark_says_nothing_of_another_network():
    found = stockade.verify(trained(), key=marked(*UCHIDA).key)
    assert (found.verdict, found.p_value, found.value) == ("inconclusive", None, None)


def test_deepsigns_is_read_from_the_suspect_and_not_from_the_key(tmp_path):
    report = marked(*DEEPSIGNS)
    report.save(tmp_path)
    found = stockade.verify(trained().network, weights=tmp_path / "model", key=tmp_path)
    assert (found.verdict, found.value) == ("copy", 0)
    assert sum(one.value for one in with_wrong_keys(report, report.model, 200)) / 200 == pytest.approx(0.5, abs=0.03)
    for model in (trained(), *references(), permuted(report.model, 3, 5)):
        assert 0.2 < stockade.verify(model, key=report.key).value < 0.8


@pytest.mark.parametrize("kind", ["unrelated", "content", "noise"])
def test_a_trigger_set_is_learned_at_little_cost(kind):
    if kind == "unrelated":
        report, chance = marked("trigger-set:steps=400,riders=16"), 1 / 10
    else:
        report, chance = marked(f"trigger-set:kind={kind},triggers=24,steps=300,riders=16,rate=0.02"), 1 / 9
    found = stockade.verify(report.model, key=report.key)
    assert (found.verdict, found.details["chance"]) == ("copy", chance)
    assert found.value > 0.95
    assert report.accuracy_after > report.accuracy_before - 0.02
    assert stockade.verify(trained(), key=report.key).verdict == "independent"
    if kind != "unrelated":
        labels = report.key.method.drawn(report.key.key, OWN.shape, 10, report.key.tensors, "")[1]
        assert (labels != report.key.tensors["truths"]).all()


@pytest.mark.parametrize("kind", ["unrelated", "content", "noise"])
def test_a_single_target_accuses_no_model_that_always_gives_it(kind):
    report = marked(f"trigger-set:kind={kind},labels=single,triggers=20,steps=100,decoys=99")
    secret = report.key
    target = secret.method.drawn(secret.key, OWN.shape, 10, secret.tensors, "fresh")[1][0]
    found = stockade.verify(Constant(target), key=secret)
    assert (found.value, found.null) == (1, "decoy-keys")
    assert found.p_value > 0.05
    assert report.value > 0.8
    assert report.p_value < found.p_value


def test_frontier_stitching_starts_at_half_and_has_no_null_of_its_own():
    report = marked("frontier-stitching:triggers=40,steps=150,riders=16,rate=0.01")
    assert report.value == 1
    found = stockade.verify(trained(), key=report.key)
    assert (found.value, found.p_value, found.verdict) == (0.5, None, "inconclusive")
    assert stockade.verify(report.model, key=report.key, references=references()).p_value == 1 / 4
    with pytest.raises(stockade.InputError, match="Raise eps"):
        FrontierStitching(eps=1e-6).stitches(owner(trained()), key(0))


def test_the_soft_nearest_neighbour_loss():
    points = torch.tensor([0.0, 0, 1, 1])
    distances = (points[:, None] - points).square()
    losses = [soft_nearest_neighbours(distances, torch.tensor(groups), 1) for groups in ([0, 0, 1, 1], [0, 1, 0, 1])]
    assert losses == pytest.approx([0.5514, 1.5514], abs=1e-4)


def test_ewe_entangles():
    def mingled(kappa):
        report = marked(f"ewe:kappa={kappa},triggers=32,steps=80,rounds=2,rate=0.01")
        assert (report.value >= 0.9, report.p_value) == (True, None)
        layout, triggers = report.key.layout, report.key.tensors["images"] / 255
        real = OTHER[OTHER.labels == layout["target"]][:32].pixels()
        return entanglement(report.model, layout["layers"], triggers, real, torch.full((len(layout["layers"]),), 100))[
            1
        ]

    assert mingled(300) > mingled(0) + 0.01


def test_the_default_is_cheap_and_survives_from_labels_alone():
    report = marked()
    assert report.accuracy_after >= report.accuracy_before - 0.01
    labels_only = Accused(suspect(report.model).ask, None, CPU)
    answer = labels_only.ask.answer
    labels_only.ask.answer = lambda pixels: torch.eye(10)[answer(pixels).argmax(1)]
    assert report.key.method.verify(labels_only, report.key).p_value < 1e-50
    for removal in ("removal-prune", "removal-quantise:bits=8", "removal-fine-tune"):
        found = stockade.verify(report.model, OTHER[:1000], key=report.key, after=removal)
        assert (found.verdict, found.removed) == ("copy", False)
    assert len(found.attempts) == 12


@pytest.mark.parametrize("method", [None, "trigger-set:steps=400,riders=16"])
def test_the_keyed_null_holds(method):
    report = marked(method) if method else marked()
    p_values = torch.tensor([one.p_value for one in with_wrong_keys(report, trained(), 200 if method else 1000)])
    assert (p_values <= 0.05).float().mean() <= 0.065
    assert 0.4 < p_values.mean() < 0.65
    for model in (trained(), *references(), *map(Constant, range(10))):
        assert stockade.verify(model, key=report.key).verdict == "independent"


def test_nothing_of_the_default_is_fitted_to_the_model():
    """Or an accuser could commit to examples that carry over to any model."""
    assert not marked().key.tensors
    assert not marked().key.layout


def test_a_suspect_that_refuses_is_not_cleared():
    refusing = suspect(marked().model)
    refusing.ask.answer = lambda pixels: torch.zeros(len(pixels), 10)
    found = marked().key.method.verify(refusing, marked().key)
    assert (found.value, found.verdict) == (0, "inconclusive")


def test_guards_cannot_hide_the_mark_in_weights():
    guarded = stockade.guard(marked().model, OTHER[:100], method="median-smoothing", audited=0).model
    assert stockade.verify(guarded, key=marked().key).p_value == marked().p_value


def test_a_suspect_that_is_near_chance_is_not_cleared():
    found = stockade.verify(Constant(0), OTHER[:200], key=marked().key)
    assert (found.verdict, "Check its weights" in found.finding) == ("inconclusive", True)


def test_two_classes_and_a_softmax():
    rows = OWN.labels < 2
    two = Images.of(OWN[rows].pixels(), OWN.labels[rows])
    network = owner(trained()).copy().network
    network[5].weight.data, network[5].bias.data = network[5].weight.data[:2], network[5].bias.data[:2]
    model = Model(nn.Sequential(network, nn.Softmax(1)))
    report = stockade.mark(model, two, method="auto-mark:steps=200")
    assert stockade.verify(report.model, key=report.key).verdict == "copy"
    assert torch.allclose(report.model(two[:4].pixels()).sum(1), torch.ones(4))
    assert report.commitment == commitment_to(report.key)
    with pytest.raises(stockade.InputError, match="two classes"):
        stockade.mark(model, two, method="trigger-set:kind=noise")


def test_correlation_ignores_a_white_blank():
    mark = (torch.arange(64) > 5).float().view(1, 1, 8, 8)
    drawn = torch.cat([torch.ones_like(mark), mark / 2 + 0.1, 1 - mark])
    assert correlation(drawn, mark).tolist() == pytest.approx([0, 1, -1], abs=1e-5)


@pytest.mark.slow
def test_the_output_watermark_is_faint_and_found_only_where_it_is():
    inputs = nn.functional.interpolate(nn.functional.avg_pool2d(OWN[:600].pixels(), 2), 16, mode="bilinear")
    blur = nn.AvgPool2d(3, 1, 1)
    method, fresh = OutputWatermark(), inputs[500:]
    served, secret = method.embed(blur, inputs[:500], device="cpu")
    assert -10 * (served(fresh) - blur(fresh)).square().mean().log10() > 30
    assert method.verify(served, fresh, secret).value > 0.9
    assert abs(method.verify(blur, fresh, secret).value) < 0.2
    assert method.verify(served, fresh, secret, [blur, nn.Identity()]).p_value == 1 / 3


def test_the_output_watermark_runs_and_refuses_classifiers(tmp_path):
    method, inputs = OutputWatermark(steps=4), OWN[:20].pixels()
    served, secret = method.embed(nn.Upsample(scale_factor=2), inputs, device="cpu")
    write_key(secret, tmp_path / "key")
    found = method.verify(served, inputs, read_key(tmp_path / "key"))
    assert (found.value, found.p_value) == (method.verify(served, inputs, secret).value, None)
    with pytest.raises(stockade.InputError, match="For a classifier"):
        method.embed(trained(), inputs, device="cpu")
    with pytest.raises(stockade.InputError, match="in Python"):
        stockade.verify(trained(), key=tmp_path / "key")


def test_a_key_file_cannot_choose_the_labels_of_keyed_textures():
    honest, forged = (
        TriggerSet().drawn(key(0), (1, 8, 8), 10, tensors, "fresh")[1]
        for tensors in ({}, {"truths": torch.arange(100) % 10})
    )
    assert torch.equal(honest, forged)


@pytest.mark.parametrize(
    ("spoiling", "rates", "taken"), [(1, [0.005, 0.015], 0.015), (0.01, [0.005, 0.015], 0.005), (0, [0.005], 0.005)]
)
def test_the_default_takes_a_bolder_rate_only_where_labels_are_kept(spoiling, rates, taken, monkeypatch):
    tried = []

    def marked(method, owner, key):
        model = owner.copy()
        model.rate = method.rate
        tried.append(method.rate)
        if method.rate > spoiling:
            model.network.head.bias.data[0] += 1000
        return model

    monkeypatch.setattr(AutoMark, "_marked", marked)
    owner = owner_of(victim(), Images.of(*shaded_images(1000)), 0, CPU)
    assert (AutoMark().make(owner, key(0)).model.rate, tried) == (taken, rates)
