import copy
import json

import pytest
import torch
from torch import nn
from toys import linear, linear_task, small_cnn

import stockade
from stockade import Linf
from stockade.commands.demonstration import SAMPLE
from stockade.core.images import Images
from stockade.core.noise import Noise
from stockade.core.problem import Problem
from stockade.training import loop
from stockade.training.objectives import FastAt, Standard
from stockade.training.recipe import Recipe, crop_and_flip

CPU = torch.device("cpu")


def toy():
    """Its margin is 0.4, and 0.1 at the worst point, (0.4, 0.6)."""
    return linear([[0, 0], [1, -2]], [0, 0.9]), Problem.of(torch.full((1, 1, 1, 2), 0.5), torch.tensor([1]), Linf(0.1))


def noise_images(count=33):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(count, 3, 8, 8, generator=generator), torch.arange(count) % 5


def test_the_standard_loss():
    model, batch = toy()
    assert Standard().score(model, batch, Standard().craft(model, batch)).item() == pytest.approx(0.513015, abs=1e-6)


def test_fast_at_takes_one_long_step_from_its_random_start(monkeypatch):
    model, batch = toy()
    monkeypatch.setattr(Linf, "random_point", lambda self, clean, noise: clean + torch.tensor([0.1, -0.1]))
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    crafted = FastAt().craft(model, batch)
    FastAt().score(model, batch, crafted)
    assert (crafted - batch.clean).flatten().tolist() == pytest.approx([-0.025, 0.025], abs=1e-6)
    assert len(calls) == 2
    assert all(weight.grad is None for weight in model.parameters())


def test_schedules():
    assert [Recipe().rate_at(done) for done in (0.49, 0.5, 0.75)] == pytest.approx([0.1, 0.01, 0.001])
    assert [FastAt.recipe.rate_at(done) for done in (0, 0.25, 0.5, 1)] == pytest.approx([0, 0.1, 0.2, 0])


def test_augmentation_shifts_and_mirrors_each_image_on_its_own():
    pixels = torch.zeros(2000, 2, 8, 12)
    pixels[:, :, 4, 3] = 1
    moved = crop_and_flip(pixels, Noise.seeded(0, torch.arange(2000)))
    assert torch.equal(moved[:, 0], moved[:, 1])
    places = {tuple(place) for place in moved[:, 0].nonzero()[:, 1:].tolist()}
    assert places == {(row, column) for row in (3, 4, 5) for column in (2, 3, 4, 7, 8, 9)}


def test_one_seed_gives_one_model_and_the_callers_is_untouched():
    model = small_cnn()
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(stockade.StockadeWarning):  # random labels
        digests = [
            stockade.train(model, noise_images(), Linf(0.01), epochs=2, batch_size=8, seed=seed).model.digest()
            for seed in (0, 0, 1)
        ]
    assert digests[0] == digests[1] != digests[2]
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_every_image_is_used_once_an_epoch_and_never_alone():
    sizes, seen = [], []

    class Watcher(Standard):
        def craft(self, model, batch):
            sizes.append(len(batch))
            seen.extend(batch.labels.tolist())
            return batch.clean

    images = Images.of(noise_images(33)[0], torch.arange(33))
    loop.fit(small_cnn(classes=33), images, Watcher(), None, Recipe(epochs=1, batch_size=2), seed=0, device=CPU)
    assert (min(sizes), sorted(seen)) == (2, list(range(33)))


class Recorder(Standard):
    """Remembers the weights at the start of each step, and spoils the loss from one of them on."""

    def __init__(self, spoil_from):
        vars(self).update(weights=[], spoil_from=spoil_from)

    def score(self, model, batch, crafted):
        self.weights.append(model[0].weight.detach().clone())
        return super().score(model, batch, crafted) * (torch.nan if len(self.weights) > self.spoil_from else 1)


@pytest.mark.parametrize(
    ("spoil_from", "scores", "why"), [(2, [0.5] * 5, "NaN"), (9, [0.1, 0.5, 0.4, 0.25], "collapsed")]
)
def test_a_bad_epoch_ends_the_run_with_the_last_good_weights(spoil_from, scores, why, monkeypatch):
    left = iter(scores)
    monkeypatch.setattr(loop, "_accuracy_under_attack", lambda model, batch: next(left))
    model, objective = small_cnn(), Recorder(spoil_from)
    history = loop.fit(model, Images.of(*noise_images()), objective, Linf(0.1), Recipe(epochs=5), seed=0, device=CPU)
    assert why in history.stopped
    assert len(history.epochs) == 2
    assert torch.equal(model[0].weight, objective.weights[2])


def test_a_trained_model_gets_a_gentle_rate_and_never_comes_back_ruined():
    model, *data = linear_task(count=400)
    assert stockade.train(model, data, epochs=1).settings["recipe"]["rate"] == pytest.approx(0.01)
    with pytest.warns(stockade.StockadeWarning, match="starting weights were kept"):
        report = stockade.train(model, data, Linf(0.001), epochs=2, rate=1000)
    assert report.audit.clean_accuracy == 1
    assert "0 epochs" in report.to_html()


def test_a_model_that_ends_in_a_softmax_is_refused():
    with pytest.raises(stockade.InputError, match="softmax"):
        stockade.train(nn.Sequential(small_cnn(), nn.Softmax(1)), noise_images())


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
    assert "Hardened model" in (tmp_path / "report.html").read_text()
    assert sum(file.stat().st_size for file in SAMPLE.iterdir()) <= 3_000_000
