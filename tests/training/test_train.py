"""`train` as users call it."""

import json
import re

import pytest
import torch
from lessons import batch_of, noise_images, same, shaded_images, toy, weights_of
from torch import nn
from toys import Calls, linear_task, small_cnn

import stockade
from stockade import L2, InputError, Linf
from stockade.commands.demonstration import SAMPLE
from stockade.core import catalogue
from stockade.core.model import Card, Model
from stockade.training import budgeting
from stockade.training.objectives.default import AutoAt
from stockade.training.objectives.one_step import Standard

pytestmark = [
    pytest.mark.filterwarnings("ignore::stockade.StockadeWarning"),
    pytest.mark.usefixtures("short_blind_search"),
]
DATA = shaded_images()
QUICK = {"generated-data": "generated-data:width=8,sampling_steps=2,ratio=0.2", "free-at": "free-at:replays=2"}
# The others are in test_distillation.py and test_doubtful_data.py.
UNTAUGHT = [
    name
    for name in catalogue.ids("objective")
    if not re.search("distillation|sifting|dpa", catalogue.CATALOGUE[name][1])
]
TRAIN_ATTACKS = {"fast-at", "n-fgsm", "dverge"}


def train(model="small-cnn-8", threat=Linf(0.01), data=DATA, **options):  # noqa: B008
    return stockade.train(model, data, threat, **{"epochs": 4, "batch_size": 16} | options)


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        (name, norm)
        if norm == "linf" or name in ("auto-at", "trades")
        else pytest.param(name, norm, marks=pytest.mark.slow)
        for name in UNTAUGHT
        for norm in catalogue.method_class(name).norms or ("linf",)
    ],
)
def test_every_objective_learns_in_each_of_its_norms(name, norm, tmp_path):
    threat, rate = Linf(0.01) if norm == "linf" else L2(0.1), {"ibp": 0.01, "llr": 0.02}.get(name)
    report = train(threat=threat, method=QUICK.get(name, name), rate=rate, out=tmp_path)
    assert report.audit.robust_accuracy > 0.9
    assert stockade.load(tmp_path / "model").digest() == report.model.digest()


@pytest.mark.parametrize("name", sorted(set(UNTAUGHT) - TRAIN_ATTACKS))
def test_crafting_leaves_no_trace_on_the_model_or_the_batch(name):
    model, (pixels, labels) = small_cnn().train(), noise_images()
    before, batch = weights_of(model), batch_of(pixels.clone(), labels, Linf(0.1))
    crafted = catalogue.method_class(name)().craft(model, batch)
    points = crafted[0] if isinstance(crafted, tuple) else crafted
    assert same(before, weights_of(model))
    assert all(layer.training for layer in model.modules())
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.equal(batch.clean, pixels)
    assert not points.requires_grad
    assert Linf(0.1 * {"kurakin-at": 2, "mma": 1.6, "auto-at": 2}.get(name, 1)).contains(pixels, points).all()


# group-norm takes away each image's shade, which is all that these classes differ in. tests/privacy covers it.
@pytest.mark.parametrize(
    "name", sorted(set(catalogue.ids("training-addon or model-edit")) - {"class-mask", "gaussian-noise", "group-norm"})
)
def test_every_addon_composes_with_trades(name, tmp_path):
    extra = DATA[0].flip(3) if name == "self-training" else None
    report = train(method="trades:steps=2", addons=[QUICK.get(name, name)], extra_data=extra, epochs=6, out=tmp_path)
    assert report.audit.robust_accuracy > 0.9
    assert torch.equal(stockade.load(tmp_path / "model")(DATA[0]), report.model(DATA[0]))
    assert report.settings["addons"][0].startswith(name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "atta", "addons": ["cutmix"]}, "perturbation for each image"),
        ({"method": "yopo", "addons": ["awp"]}, "several passes"),
        ({"method": "ibp", "addons": ["smooth-at"]}, "no rule for this model's use of silu"),
        ({"method": "dverge", "addons": ["cas"]}, "bare network"),
        ({"method": "awp"}, "--with awp"),
        ({"addons": ["trades"]}, "--method trades"),
        ({"addons": ["awp", "awp:gamma=0.1"]}, "twice"),
        ({"addons": ["self-training"]}, "--extra-data"),
        ({"addons": [object()]}, "no add-on"),
        ({"method": "trades", "teacher": small_cnn()}, "no use for --teacher"),
        ({"method": "ensemble-at", "teacher": small_cnn()}, "5 classes"),
        ({"method": "ibp", "threat": L2(0.1)}, "no l2 form"),
        ({"method": "pgd-at", "threat": None}, "--eps"),
        ({"model": nn.Sequential(small_cnn(classes=3), nn.Softmax(1)), "method": "ibp"}, "last softmax"),
        ({"minutes": 0}, "minutes"),
        ({"resume": True}, "--out"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(options, message):
    with pytest.raises(InputError, match=message):
        train(**options)


def test_one_seed_gives_one_model_and_the_callers_is_untouched():
    model = small_cnn(classes=3)
    before, state = weights_of(model), torch.get_rng_state()
    options = {"method": "trades:steps=2", "addons": ["awp", "cutmix", "weight-averaging", "smooth-at"], "epochs": 1}
    digests = [train(model, seed=seed, **options).model.digest() for seed in (0, 0, 1)]
    assert digests[0] == digests[1] != digests[2]
    assert same(before, weights_of(model))
    assert torch.equal(state, torch.get_rng_state())


def test_no_held_out_image_is_trained_on():
    seen = set()

    class Watching(Standard):
        def craft(self, model, batch):
            seen.update(batch.clean.sum((1, 2, 3)).tolist())
            return batch.clean

    report = train(method=Watching(), addons=["early-stopping"], augment=False)
    assert (report.audit.images, report.validation_images, len(seen)) == (24, 21, 240 - 24 - 21)
    assert not seen & set(report.audit.tally.images.pixels().sum((1, 2, 3)).tolist())


def test_copies_of_audited_images_are_not_learned_from_unnoticed():
    report = train(test_data=(DATA[0][:10], DATA[1][:10]), extra_data=DATA[0], epochs=1)
    assert report.settings["training_images"] + report.validation_images == 230
    assert [note.split()[0] for note in report.notes if "copies" in note] == ["10", "10", "23"]
    assert "far too high" in train(test_data=DATA, epochs=1).warnings[-1]
    first = train()
    assert not train(first.model, epochs=1).warnings
    assert "may have learned" in train(first.model, epochs=1, seed=1).warnings[-1]


@pytest.mark.parametrize("options", [{"method": "pgd-at", "addons": ["awp"]}, {"method": "yopo"}, {"method": "llr"}])
def test_a_model_that_normalises_in_place_trains_like_any_other(options):
    ways = (lambda network, x: network((x - 0.5) / 0.25), lambda network, x: network(x.sub_(0.5).div_(0.25)))
    assert len({train(Calls(small_cnn(classes=3), way), epochs=1, **options).model.digest() for way in ways}) == 1


def test_the_default_fits_itself_to_the_budget_and_the_network():
    small, large = (train(None, Linf(eps), epochs=1, addons=["smooth-at"]).settings for eps in (0.01, 0.2))
    assert (small["method"], small["recipe"]["optimiser"]) == ("auto-at:steps=1,overshoot=1.25,trust=0.7", "muon")
    assert large["method"] == "auto-at:steps=10,overshoot=1.1,trust=0"
    assert train(nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), epochs=1).settings["recipe"]["optimiser"] == "sgd"


def test_the_default_softens_labels_with_remembered_answers():
    model, batch = toy(eps=0, done=0.25)
    answer, remembered = torch.tensor(0.8).sigmoid().item(), 0.5
    for _ in range(2):
        remembered += 0.3 * (answer - remembered)
        assert AutoAt(trust=0.6).craft(model, batch)[1][0, 1].item() == pytest.approx(0.7 + 0.3 * remembered)


def test_a_refused_run_leaves_its_folder_free(tmp_path):
    with pytest.raises(InputError, match="silu"):
        train("silu-cnn", method="ibp", out=tmp_path)
    assert train(method="ibp", epochs=1, out=tmp_path).epochs


def test_a_wrapped_model_with_two_heads_gets_two_new_ones(tmp_path):
    def build():
        layers = nn.ModuleList([nn.Linear(192, 8), nn.Linear(8, 5), nn.Linear(8, 5)])
        return Calls(layers, lambda net, x: net[1](hidden := net[0](x.flatten(1))) + net[2](hidden))

    report = train(nn.DataParallel(build()), None, epochs=1, out=tmp_path)
    assert report.settings["recipe"]["rate"] == pytest.approx(0.01)
    assert stockade.load(build(), weights=tmp_path / "model").card.heads == ("network.2", "network.1")


def test_a_trained_model_gets_a_gentle_rate_and_never_comes_back_ruined():
    model, *data = linear_task(count=1000)
    assert train(model, None, data, epochs=1).settings["recipe"]["rate"] == pytest.approx(0.01)
    report = train(model, Linf(0.001), data, method="fast-at", epochs=2, rate=1000)
    assert (report.audit.clean_accuracy, report.kept_epoch) == (1, 0)
    assert "starting weights" in report.warnings[0]
    assert "chose\nthe starting weights" in report.to_html()


def test_a_model_that_names_one_class_is_reported():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    nn.init.zeros_(model[1].weight).requires_grad_(False)
    assert "one class only" in train(model).warnings[-1]


@pytest.mark.parametrize(("outputs", "ending"), [(2, nn.Softmax(1)), (1, nn.Sigmoid()), (1, nn.Identity())], ids=str)
def test_a_model_that_ends_in_probabilities_or_one_output_trains(outputs, ending):
    report = train(nn.Sequential(small_cnn(classes=outputs), ending), data=shaded_images(classes=2), method="trades")
    assert report.audit.robust_accuracy > 0.9
    assert not report.model.edits


def test_other_classes_get_a_new_head_that_the_folder_restores(tmp_path):
    model = Model(small_cnn(), Card(class_names=tuple("abcde")))
    report = train(model, classes=["red", "green", "blue"], out=tmp_path)
    opened = stockade.load(small_cnn(), weights=tmp_path / "model")
    assert (opened.card.class_names, opened(DATA[0]).shape[1]) == (("red", "green", "blue"), 3)
    assert opened.digest() == report.model.digest()
    assert report.audit.robust_accuracy > 0.9
    assert model.network[-1].out_features == 5


def test_the_models_own_classes_keep_its_head_in_its_order():
    model = Model(small_cnn(), Card(class_names=tuple("edcba")))
    report = train(model, None, (DATA[0], ["abc"[label] for label in DATA[1]]))
    assert (report.model.card.class_names, report.model.card.heads) == (tuple("edcba"), ())
    assert (report.model(DATA[0]).argmax(1) == 4 - DATA[1]).float().mean() > 0.9


@pytest.mark.parametrize(("cost", "network"), [(1.0, "silu-cnn"), (1e-9, "preact-resnet18")])
def test_minutes_choose_the_network_and_the_steps(cost, network, monkeypatch):
    monkeypatch.setattr(budgeting, "_seconds", lambda work, patience, course: cost)
    monkeypatch.setattr("stockade.training.job.MOST_EPOCHS", 1)
    report = train(None, data=shaded_images(24), epochs=None, batch_size=2, minutes=0.2)
    assert report.settings["model"] == network
    assert (report.settings["batches"] < 11) == (cost == 1)


def test_a_trained_folder_opens_with_its_names_and_gives_the_reported_figure(tmp_path):
    report = stockade.train(None, SAMPLE / "train.npz", test_data=SAMPLE / "test.npz", epochs=1, out=tmp_path)
    again = stockade.audit(tmp_path / "model", SAMPLE / "test.npz", Linf(0))
    assert again.clean_correct == report.audit.clean_correct > 600
    assert again.per_class[1]["name"] == "Trouser"
    assert json.loads((tmp_path / "report.json").read_text())["images_per_second"] > 0


def test_the_demo_hardens_a_model_on_real_images(tmp_path):
    report = stockade.demo(epochs=2, out=tmp_path)
    assert report.before.robust_accuracy + 0.2 < report.after.robust_accuracy
    assert stockade.load(tmp_path / "model").digest() == report.after.settings["weights_sha256"]
    assert report.checkup.audit.settings["weights_sha256"] == report.after.settings["weights_sha256"]
    assert (tmp_path / "checkup" / "scan" / "report.html").is_file()
    assert "Hardened model" in (tmp_path / "report.html").read_text()
    assert sum(file.stat().st_size for file in SAMPLE.iterdir()) <= 3_000_000
