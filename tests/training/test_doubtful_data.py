import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backdoored import TARGET, TEST, TRAIN, accuracy, network, success
from lessons import CPU, noise_images, same, shaded_images, toy
from torch import nn

import stockade
from stockade.backdoors.planting import BadNets, poison
from stockade.core.images import Images
from stockade.training import loop
from stockade.training.objectives.dpa import Dpa, tolerances
from stockade.training.objectives.sifting import Abl, Census, Epic, TrimmedLoss, facility_location, lone_medoids

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")
ADAM = {"batch_size": 64, "optimiser": "adam", "rate": 0.005, "test_data": TEST[:50]}


def fresh():
    torch.manual_seed(0)
    return network("norms")


def test_trimming_fits_the_constant_without_the_outlier():
    values, one = torch.tensor([0.0, 0, 0, 0, 100]), torch.zeros(5, dtype=torch.long)
    assert values[TrimmedLoss(alpha=0.8).lowest((values - values.mean()).square(), one)].mean() == 0
    assert TrimmedLoss(alpha=1).lowest(values, one).all()
    assert TrimmedLoss(alpha=0.5).lowest(torch.tensor([1.0, 2, 8, 9]), torch.tensor([0, 0, 1, 1])).tolist() == [
        1,
        0,
        1,
        0,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("fresh_weights", [False, True])
def test_trimming_drops_wrong_labels(fresh_weights):
    flipped = stockade.plant(None, TRAIN[:3000], method="label-flip:rate=0.3")
    report = stockade.train(
        fresh(), flipped.data, method=TrimmedLoss(alpha=0.65, fresh=fresh_weights), epochs=8, **ADAM
    )
    kept = np.setdiff1d(np.arange(3000), report.set_aside)
    assert len(kept) == pytest.approx(0.65 * 3000, abs=10)
    assert np.isin(kept, flipped.poisoned).mean() < 0.05
    assert accuracy(report.model) > 0.7


def test_abl_climbs_below_gamma_and_descends_above():
    model, batch = toy(copies=2, done=0.01)  # its loss is 0.513

    def gradient(loss):
        return torch.autograd.grad(loss, model[1].weight)[0]

    plain = gradient(F.cross_entropy(model(batch.clean), batch.labels))
    for gamma, sign in (0.8, -1), (0.2, 1):
        assert torch.allclose(gradient(Abl(gamma=gamma).score(model, batch, (batch.clean, batch.labels))), sign * plain)


@pytest.mark.slow
def test_abl_isolates_poisons_and_unlearns_them():
    data = poison(BadNets(target=TARGET), TRAIN, 10, 0, CPU, None)
    report = stockade.train(fresh(), data.images, method="abl", epochs=6, test_data=TEST[:50])
    assert np.isin(report.set_aside, data.poisoned).mean() > 0.8
    assert success(report.model) < 0.1
    assert accuracy(report.model) > 0.7
    without = stockade.train(fresh(), data.images, method="abl:unlearn_at=1", epochs=3, test_data=TEST[:50])
    assert success(without.model) > 0.8
    assert "By class" in report.to_html()


def test_epic_drops_only_the_lone_point():
    points = 0.01 * torch.randn(41, 2, generator=torch.Generator().manual_seed(0))
    points[20:40, 0] += 10
    points[40] = torch.tensor([5, 29.6])
    assert lone_medoids(points, 3).tolist() == [40]


def test_lazy_greedy_is_plain_greedy():
    points = torch.randn(60, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    distances, chosen = torch.cdist(points, points), []
    for _ in range(8):
        chosen.append(min(range(60), key=lambda at: distances[[*chosen, at]].amin(0).sum()))
    assert facility_location(distances, 8) == chosen


def test_epic_never_takes_an_image_back_or_empties_a_class():
    draws, labels = torch.Generator().manual_seed(0), torch.tensor([0] * 40 + [1] * 3 + [2])
    kept = torch.ones(44, dtype=torch.bool)
    for _ in range(30):
        before, kept = kept, Epic(medoids=0.9).sift(Census(torch.randn(44, 3, generator=draws), labels), kept)
        assert not (kept & ~before).any()
    assert kept.sum() < 20
    assert labels[kept].unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "method", ["trimmed-loss:fresh=true", "abl:unlearn_at=0.7", "epic:medoids=0.3", "dpa:members=3"]
)
def test_a_killed_run_resumes_to_the_same_result(method, tmp_path, monkeypatch):
    def run(**options):
        return stockade.train("small-cnn-4", shaded_images(120), method=method, epochs=4, batch_size=16, **options)

    whole, steps, step = run(), itertools.count(), loop.Learner.step

    def dying(learner, batch):
        if next(steps) == 17:
            raise KeyboardInterrupt
        return step(learner, batch)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "SAVE_EVERY", 0)
        patch.setattr(loop.Learner, "step", dying)
        with pytest.raises(KeyboardInterrupt):
            run(out=tmp_path)
    resumed = run(out=tmp_path, resume=True)
    assert resumed.model.digest() == whole.model.digest()
    assert resumed.set_aside == whole.set_aside


@pytest.mark.parametrize(("votes", "tolerated"), [([6, 4, 0], 1), ([4, 6, 0], 0), ([5, 5, 0], 0), ([0, 1, 9], 3)])
def test_the_certificate_of_known_votes(votes, tolerated):
    assert tolerances(torch.tensor([votes])).item() == tolerated


def test_the_certificate_is_exact_by_brute_force():
    ballots = torch.tensor(list(itertools.product(range(3), repeat=6)))
    votes = F.one_hot(ballots).sum(1)
    changes = (ballots[:, None] != ballots).sum(2)
    flips = votes.argmax(1)[:, None] != votes.argmax(1)
    assert torch.equal(tolerances(votes), changes.masked_fill(~flips, 9).amin(1) - 1)


def ensemble(pixels, labels, members=5, **options):
    torch.manual_seed(0)
    tiny = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(3), nn.Linear(3, 3))
    options = {"test_data": noise_images(3, 3), "epochs": 3, "rate": 0.3} | options
    return stockade.train(tiny, (pixels, labels), method=f"dpa:members={members}", **options).model


def members_of(model):
    return [member.state_dict() for member in (model.network, *model.edits[0].others)]


def differing(first, second):
    return sum(not same(*pair) for pair in zip(members_of(first), members_of(second), strict=True))


@pytest.mark.parametrize("options", [{}, {"test_data": None}])
def test_order_changes_no_member_and_one_image_at_most_one(options):
    pixels, labels = shaded_images(61)
    first, order = ensemble(pixels[:60], labels[:60], **options), torch.randperm(60)
    assert differing(first, ensemble(pixels[order], labels[order], **options)) == 0
    assert differing(first, ensemble(pixels.roll(1, 0), labels.roll(1), **options)) == 1
    assert differing(first, ensemble(pixels[:60], labels[:60].index_fill(0, torch.tensor([0]), 2), **options)) == 1


def test_no_removal_or_hostile_addition_changes_a_certified_answer():
    (pixels, labels), test = shaded_images(24), [part[24:] for part in shaded_images(60)]
    test = test[0].lerp(test[0].roll(1, 0), torch.linspace(0, 0.5, 36).view(-1, 1, 1, 1)), test[1]  # up to a boundary
    model = ensemble(pixels, labels, 3)
    report, said = stockade.certify(model, test), model(test[0]).argmax(1)
    assert 5 < report.certified_correct < report.clean_correct
    changed = torch.zeros(36, dtype=torch.bool)
    sets = [(pixels[torch.arange(24) != at], labels[torch.arange(24) != at]) for at in range(24)]
    sets += [(torch.cat([pixels, test[0][at : at + 1]]), F.pad(labels, (0, 1), value=(at + 1) % 3)) for at in range(12)]
    for data in sets:
        changed |= ensemble(*data, 3)(test[0]).argmax(1) != said
    assert changed.any()
    assert not changed[report.certified].any()


def test_an_empty_partition_votes_for_class_0_and_all_opens_again(tmp_path):
    pixels, labels = shaded_images(12)
    report = stockade.train(
        "small-cnn-4", (pixels, labels), method="dpa:members=40", epochs=1, test_data=noise_images(3, 3), out=tmp_path
    )
    opened, used = (
        stockade.load(tmp_path / "model"),
        sum(map(bool, Dpa(members=40).partitions(Images.of(pixels, labels)))),
    )
    assert torch.equal(opened(pixels), report.model(pixels))
    assert (opened(pixels).ceil().sum(1) == 40).all()
    assert (opened(pixels)[:, 0] >= 40 - used).all()
    proof = stockade.certify(tmp_path / "model", (pixels, labels), poisons=5, out=tmp_path / "proof")
    assert proof.certified == [0, 3, 6, 9]
    assert "add or remove 5 training images" in proof.finding
    card = json.loads((tmp_path / "model/stockade.json").read_text())
    card["edits"][0]["options"]["members"] = 3000
    (tmp_path / "model/stockade.json").write_text(json.dumps(card))
    with pytest.raises(stockade.InputError, match="lacks the weights"):
        stockade.load(tmp_path / "model")


def test_binary_images_fill_every_partition():
    pixels, labels = shaded_images(200)
    assert all(Dpa(members=15).partitions(Images.of(pixels.round(), labels)))


def test_the_hash_ignores_labels():
    images = Images.of(*shaded_images(30))
    parts = (Dpa(members=4).partitions(one) for one in (images, replace(images, labels=images.labels.roll(1))))
    assert all(torch.equal(first.indices, second.indices) for first, second in zip(*parts, strict=True))


def test_what_would_void_the_proof_is_refused():
    data = shaded_images(60)
    for options, message in (
        ({"addons": ["awp"]}, "no add-ons"),
        ({"minutes": 1}, "no --minutes"),
        ({"limit": 30}, "no --limit"),
    ):
        with pytest.raises(stockade.InputError, match=message):
            stockade.train("small-cnn-4", data, method="dpa", **options)
    model = ensemble(*data)
    with pytest.raises(stockade.InputError, match="Leave out --eps"):
        stockade.certify(model, data, stockade.Linf(0.1), method="dpa")
    with pytest.raises(stockade.InputError, match="not made with dpa"):
        stockade.certify(model.network, data, method="dpa")
    with pytest.raises(stockade.InputError, match="void"):
        stockade.train(model, data, epochs=1)
