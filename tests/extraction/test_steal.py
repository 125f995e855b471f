"""`steal`, and tables of it."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from backdoored import TEST, TRAIN, toy
from guarding import DATA, victim
from lessons import CPU
from servers import serving
from torch import nn
from torchvision.transforms.functional import to_pil_image

import stockade
from stockade import InputError
from stockade.cli import main
from stockade.commands.substitutes import open_substitute
from stockade.commands.theft_rows import TheftRow
from stockade.core import catalogue
from stockade.core.classifier import Classifier
from stockade.core.images import Images
from stockade.extraction.copying import imitation_loss
from stockade.extraction.oracle import Oracle
from stockade.extraction.transfer import TransferExtraction
from stockade.files.experiment import read_experiment
from stockade.files.folder import save_model
from stockade.files.remote import Remote

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")
QUICK = {"method": "auto-steal:epochs=15", "substitute": "small-cnn-8", "queries": [60]}


@functools.cache
def _colour_encoder():
    return stockade.train("resnet8", DATA, epochs=1).model


def save_data(path):
    np.savez(path, images=(DATA[0] * 255).byte().permute(0, 2, 3, 1).numpy(), labels=DATA[1].numpy())


def test_a_linear_victim_is_copied_within_the_budget():
    torch.manual_seed(0)
    line, pool = nn.Sequential(nn.Flatten(), nn.Linear(10, 3)), torch.rand(1000, 1, 2, 5)
    line[1].weight.data = 4 * torch.randn(3, 10)
    line[1].bias.data = -line[1].weight.sum(1) / 2
    report = stockade.steal(line, pool, queries=500, substitute="linear", method="auto-steal:rate=1,epochs=25")
    assert report.agreement > 0.95
    assert (report.queries, report.queries_sent, report.accuracy) == (500, 500, None)
    assert [(point["queries"], point["attacker"]) for point in report.curve[-4:]] == [
        (count, attacker) for count in (250, 500) for attacker in ("soft", "hard")
    ]
    assert report.agreement == max(point["agreement"] for point in report.curve[-2:])
    assert any("no labels" in note for note in report.notes)


def test_the_oracle_counts_and_gives_no_gradient():
    oracle = Oracle.of(victim(), CPU, budget=10)
    assert not oracle(DATA[0][:6].clone().requires_grad_()).requires_grad
    with pytest.raises(InputError, match="over 10"):
        oracle(DATA[0][:5])
    assert oracle.queries == 6


@pytest.mark.parametrize("kind", ["pgd", "cw"])
def test_crafted_queries_lie_nearer_the_substitutes_boundary(kind):
    model, pixels = Classifier(toy(backdoored=False)), TEST[:64].pixels()
    crafted = TransferExtraction(queries=kind).near_boundary(model, pixels)
    before, after = (-model(some).topk(2).values.diff().median() for some in (pixels, crafted))
    assert after < 0.7 * before
    assert (crafted != pixels).flatten(1).any(1).all()  # an image that never crosses keeps its last point


@pytest.mark.parametrize("kind", ["random", "pgd"])
def test_a_label_keeping_defence_does_nothing_against_the_hard_attacker(kind):
    options = QUICK | {"method": f"transfer-extraction:loss=hard,epochs=2,queries={kind}"}
    defended = stockade.guard(victim(), DATA, method="apmsa").model
    plain, guarded = (stockade.steal(model, DATA, **options) for model in (victim(), defended))
    assert plain.model.digest() == guarded.model.digest()
    assert guarded.honest["distortion"] > 0.3
    assert guarded.queries_sent == 60


def test_losses():
    logits, labels = torch.randn(4, 3), torch.eye(3)[[0, 1, 2, 0]]
    assert torch.isclose(imitation_loss(logits, labels, "soft"), imitation_loss(logits, labels, "hard"))
    assert imitation_loss(logits, logits.softmax(1), "soft", 3).abs() < 1e-5
    assert torch.isclose(imitation_loss(torch.zeros(1, 2), torch.eye(2)[:1], "mse"), torch.tensor(0.5))
    assert imitation_loss(1e4 * logits, labels, "soft").isfinite()


@pytest.mark.parametrize("options", ["epochs=20", "queries=cw,epochs=20", "frozen=false,epochs=6"])
def test_a_pretrained_substitute_of_another_shape_is_saved_whole(options, tmp_path):
    save_model(_colour_encoder(), tmp_path / "start")
    common = {"queries": [200], "substitute": tmp_path / "start", "test_data": TEST[:200], "out": tmp_path / "run"}
    report = stockade.steal(toy(backdoored=False), TRAIN[:300], method=f"auto-steal:size=8,{options}", **common)
    copy = stockade.load(tmp_path / "run" / "model")
    assert report.accuracy > 0.2
    assert (copy(TEST[:200].pixels()).argmax(1) == TEST.labels[:200]).float().mean() == pytest.approx(
        report.accuracy, abs=0.006
    )
    frozen = all(map(torch.equal, copy.network.parameters(), _colour_encoder().network.parameters(), strict=True))
    assert frozen == ("frozen" not in options)


def test_a_memo_changes_no_result_and_keeps_victims_apart():
    memo, options = {}, QUICK | {"substitute": _colour_encoder()}
    for model in (victim(), stockade.guard(victim(), DATA, method="prediction-poisoning:budget=2").model, victim()):
        assert stockade.steal(model, DATA, memo=memo, **options).curve == stockade.steal(model, DATA, **options).curve


def test_true_labels_never_reach_the_thief():
    wrong = stockade.steal(victim(), (DATA[0], (DATA[1] + 1) % 3), **QUICK)
    assert wrong.agreement > 0.9
    assert wrong.accuracy < 0.1


def test_time_runs_out_between_budgets():
    report = stockade.steal(victim(), DATA, minutes=1e-6, **QUICK | {"queries": [20, 200]})
    assert report.queries == report.queries_sent == 20
    assert "Time ran out" in report.warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queries": 480}, "the pool has 456"),
        ({"queries": 2.5}, "whole numbers"),
        ({"test_data": DATA}, "in --test-data too"),
        ({"method": "auto-steal:loss=l1"}, "loss takes"),
        ({"method": "apmsa"}, "role extraction-defence"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(InputError, match=message):
        stockade.steal(victim(), DATA, **options)


def test_the_command_line_and_a_table(tmp_path, capsys):
    save_model(victim(), tmp_path / "victim")
    save_data(tmp_path / "data.npz")
    line = (
        f"steal --model {tmp_path}/victim --data {tmp_path}/data.npz --method auto-steal:epochs=15 --out {tmp_path}/one"
    )
    assert main([*line.split(), "--queries", "4,000"]) == 2
    assert main([*line.split(), "--queries", "30,60"]) == 0
    report = json.loads((tmp_path / "one" / "report.json").read_text())
    assert (report["queries"], report["accuracy"] > 0.8, report["agreement"] > 0.8) == (60, True, True)

    shared = 'model = "victim"\ndata = "data.npz"\nguard_data = "data.npz"\nmethod = "auto-steal:epochs=15"\n'
    (tmp_path / "t.toml").write_text(
        shared + 'queries = [30, 60]\nseeds = [0, 1]\n[[run]]\n[[run]]\nguards = "top-k"\nseeds = [1, 0]\n'
    )
    table = stockade.compare(tmp_path / "t.toml", out=tmp_path / "table")
    plain, defended = (row["curve"][-1]["accuracy"] for row in table.rows)
    assert [[run["seed"] for run in row["runs"]] for row in table.rows] == [[0, 1], [1, 0]]
    assert plain["hard"] == defended["hard"] == defended["soft"]
    assert [row[:2] for row in table.cells()[1:]] == [
        [name, count] for name in ("no defence", "top-k") for count in ("30", "60")
    ]


@pytest.mark.parametrize("name", ["theft", "theft-defences", "theft-full"])
def test_the_examples_are_valid(name, monkeypatch):
    folder = Path(__file__).parents[2] / "examples"
    read = read_experiment(folder / f"{name}.toml", [folder.parent / "reference/nets.py"])
    monkeypatch.setattr("stockade.commands.theft_rows.check_paths", lambda settings: None)
    rows = [
        TheftRow.checked({k: v for k, v in (read.shared | run).items() if k != "seeds"}, None, 0) for run in read.runs
    ]
    assert len({row.name for row in rows}) == len(rows)
    used = {catalogue.id_of(guard) for row in rows for guard in row.guards}
    assert used == (set(catalogue.ids("extraction-defence")) if name == "theft-defences" else {"apmsa"})


def test_refused_queries_do_not_shorten_the_thiefs_training(monkeypatch):
    images, answers, epochs = Images.of(*DATA), torch.eye(3)[DATA[1]], []
    answers[64:] = 0
    monkeypatch.setattr(
        "stockade.extraction.substitute.imitate", lambda *given, **_: epochs.append(given[4].epochs) or given[0]
    )
    open_substitute("linear", None, TransferExtraction(), images, 3, CPU).learn(images, answers, "soft", 0)
    assert epochs == [600]


def test_a_thief_need_not_mirror_images_whose_class_is_a_direction():
    line = nn.Sequential(nn.Flatten(), nn.Linear(12, 2, bias=False))
    line[1].weight.data = 4 * torch.tensor([[1.0, -1.0], [-1.0, 1.0]]).repeat(1, 6)
    pool = torch.rand(400, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    method = "auto-steal:epochs=10,rate=0.5,augment=false"
    assert stockade.steal(line, pool, queries=[200, 300], substitute="linear", method=method).agreement > 0.85


def test_a_single_output_is_read_as_the_user_says():
    line = nn.Sequential(nn.Flatten(), nn.Linear(4, 1), nn.Hardsigmoid())
    line[1].weight.data, line[1].bias.data = torch.ones(1, 4), torch.tensor([-2.0])
    pixels = torch.rand(100, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    data = pixels, (line(pixels)[:, 0] > 0.5).long()
    options = {"queries": [20], "substitute": "linear", "method": "auto-steal:epochs=1"}
    assert stockade.steal(line, data, outputs="sigmoid", **options).victim_accuracy == 1
    guarded = stockade.guard(line, data, method="top-k", outputs="sigmoid")
    assert guarded.honest["labels_changed"] == 0
    assert stockade.steal(guarded.model, data, **options).victim_accuracy == 1
    with serving(line, size=2, outputs="sigmoid") as url:
        assert torch.allclose(Remote(url).probabilities(pixels)[:, 1:], line(pixels), atol=1e-5)
        with pytest.raises(InputError, match="leave out --mean"):
            stockade.steal(url, data, mean=[0.5])


def test_it_says_how_the_test_images_got_their_labels(tmp_path):
    for number, (pixels, label) in enumerate(zip(DATA[0][:12], DATA[1][:12], strict=True)):
        (folder := tmp_path / "abc"[label]).mkdir(exist_ok=True)
        to_pil_image(pixels).save(folder / f"{number}.png")
    options = {"queries": [20], "substitute": "linear", "method": "auto-steal:epochs=1"}
    report = stockade.steal(victim(), DATA[0][12:], test_data=tmp_path, **options)
    assert any("sorted order" in note for note in report.notes)
    with pytest.raises(InputError, match="The substitute"):
        stockade.steal(victim(), DATA, substitute=tmp_path / "missing")
