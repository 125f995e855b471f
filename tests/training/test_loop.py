"""The loop: its data, its watch over held-out images, and kinds 16 and 17 of what goes wrong for users."""

from dataclasses import replace

import pytest
import torch
from lessons import batch_of, course_of, learner_of, noise_images, weights_of
from toys import small_cnn

from stockade import InputError, Linf
from stockade.core.images import Images
from stockade.core.noise import Noise
from stockade.training.feed import Feed
from stockade.training.loop import fit
from stockade.training.objectives.many_steps import PgdAt
from stockade.training.objectives.one_step import FastAt
from stockade.training.recipe import Recipe
from stockade.training.shifting import Shift
from stockade.training.speed import Frozen, Speed, choose_speed
from stockade.training.validation import EarlyStopping, Validation, Validator


def test_schedules():
    assert [Recipe().rate_at(done) for done in (0.49, 0.5, 0.75)] == pytest.approx([0.1, 0.01, 0.001])
    assert [FastAt.recipe.rate_at(done) for done in (0, 0.25, 0.5, 1)] == pytest.approx([0, 0.1, 0.2, 0])


def test_augmentation_shifts_and_mirrors_each_image_on_its_own():
    pixels = torch.zeros(2000, 2, 8, 12)
    pixels[:, :, 4, 3] = 1
    moved = Shift.drawn(pixels, Noise.seeded(0, torch.arange(2000)))(pixels)
    assert torch.equal(moved[:, 0], moved[:, 1])
    places = {tuple(place) for place in moved[:, 0].nonzero()[:, 1:].tolist()}
    assert places == {(row, column) for row in (3, 4, 5) for column in (2, 3, 4, 7, 8, 9)}


def test_every_image_is_used_once_an_epoch_and_never_alone():
    feed = Feed(course_of(noise_images(33, classes=33), batch_size=2, epochs=2))
    epochs = [[feed[16 * epoch + number].labels.tolist() for number in range(16)] for epoch in range(2)]
    for batches in epochs:
        assert min(map(len, batches)) == 2
        assert sorted(label for batch in batches for label in batch) == list(range(33))
    assert epochs[0] != epochs[1]


def test_eps_grows_over_the_first_epoch():
    feed = Feed(course_of(noise_images(32), recipe=Recipe(batch_size=8), threat=Linf(0.4)))
    assert [feed[number].threat.eps for number in range(5)] == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.4])


@pytest.mark.parametrize(("speed", "tolerance"), [(Speed(), 0), (Speed(True), 1e-4), (Speed(True, True), 0.2)])
def test_the_attacked_copy_keeps_up_with_the_weights_and_statistics(speed, tolerance):
    model, batch = small_cnn(), batch_of(*noise_images(), Linf(0))
    frozen, learner = Frozen(model, batch.clean, speed), learner_of(model, batch, rate=0.5)
    stale = frozen()(batch.clean)
    for _ in range(3):
        learner.step(batch)
    found = frozen()(batch.clean)
    assert model.training
    assert (
        (found - model.eval()(batch.clean)).abs().max() <= tolerance * found.abs().max() < (found - stale).abs().max()
    )


def test_a_model_that_calls_view_still_trains_channels_last():
    class Viewing(torch.nn.Sequential):
        def forward(self, pixels):
            return self[1](self[0](pixels).view(len(pixels), -1))

    model = Viewing(torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(144, 5))
    speed = choose_speed(model, noise_images()[0])
    assert speed == Speed(channels_last=True, reshape=True)
    assert fit(model, course_of(noise_images(), PgdAt(), threat=Linf(0.1), speed=speed)).kept == 1


class Recording:
    """Remembers the weights at the start of each step, and spoils the loss from one of them on."""

    def __init__(self, spoil_from=99):
        vars(self).update(weights=[], spoil_from=spoil_from)

    def score(self, model, batch, crafted):
        self.weights.append(weights_of(model))
        return super().score(model, batch, crafted) * (torch.nan if len(self.weights) > self.spoil_from else 1)


class OneStep(Recording, FastAt):
    pass


class ManySteps(Recording, PgdAt):
    pass


@pytest.fixture
def scripted(monkeypatch):
    """Train one step an epoch, with these validation scores on 400 images."""

    def run(objective, scores, rule=None, clean=None):
        records = iter(zip(scores, clean or [0.8] * len(scores), strict=True))

        def measure(self, weights):
            score, accuracy = next(records)
            return {"score": abs(score), "one_class": score < 0, "clean_accuracy": accuracy}

        monkeypatch.setattr(Validator, "measure", measure)
        validation = Validation(Images.of(*noise_images(400)), rule or EarlyStopping(), strict=rule is not None)
        model = small_cnn()
        history = fit(
            model, course_of(noise_images(), objective, epochs=len(scores), threat=Linf(0.1), validation=validation)
        )
        if history.kept < len(objective.weights):
            assert torch.equal(model[0].weight, objective.weights[history.kept]["0.weight"])
        return history

    return run


@pytest.mark.parametrize(
    ("scores", "rule", "kept"),
    [
        ([0.3, 0.5, 0.4], EarlyStopping(), 2),
        ([0.3, 0.5, 0.49], EarlyStopping(), 2),
        ([0.3, 0.5, 0.4], None, 2),
        ([0.3, 0.5, 0.49, 0.48, 0.47], None, 4),  # within noise of the best, the later one has learned more
        ([-0.5, 0.3, -0.5], None, 2),  # negative: it names one class only
    ],
)
def test_the_best_epoch_is_kept(scores, rule, kept, scripted):
    history = scripted(ManySteps(), scores, rule)
    assert (history.kept, history.stopped) == (kept, None)


def test_patience_ends_a_run(scripted):
    history = scripted(ManySteps(), [0.3, 0.5, 0.4, 0.45, 0.9], EarlyStopping(patience=2))
    assert (history.kept, len(history.epochs)) == (2, 4)


@pytest.mark.parametrize("scores", [[0.1, 0.5, 0.25, 0.6], [0.1, 0.15, 0.01, 0.6]])
def test_a_collapse_stops_single_step_training_at_its_best(scores, scripted):
    history = scripted(OneStep(), scores)
    assert (history.kept, history.collapses) == (2, [3])
    assert "collapsed" in history.stopped
    assert scripted(ManySteps(), scores).kept == 4


def test_a_dip_in_all_accuracy_is_no_collapse(scripted):
    assert scripted(OneStep(), [0.5, 0.25, 0.6], clean=[0.8, 0.5, 0.8]).kept == 3


def test_an_objective_with_a_fallback_goes_on_from_its_best_weights(scripted):
    objective = OneStep()
    vars(objective)["fallback"] = fallback = ManySteps()
    history = scripted(objective, [0.5, 0.1, 0.55, 0.6])
    assert (history.fell_back, history.kept, history.stopped) == (2, 4, None)
    assert len(fallback.weights) == 2
    assert torch.equal(fallback.weights[0]["0.weight"], objective.weights[1]["0.weight"])


def test_a_fallback_under_a_time_limit_still_ends_its_schedule(monkeypatch):
    scores, updates, objective = iter([0.5, 0.1, *[0.6] * 8]), [], OneStep()
    vars(objective)["fallback"] = ManySteps()
    monkeypatch.setattr(Validator, "measure", lambda *_: {"score": next(scores), "one_class": 0, "clean_accuracy": 1})
    monkeypatch.setattr(Recipe, "rate_at", lambda self, done: updates.append(done) or 0.1)
    validation = Validation(Images.of(*noise_images(400)), EarlyStopping())
    fit(small_cnn(), course_of(noise_images(), objective, budget=9, threat=Linf(0.1), validation=validation))
    assert updates[::2] == pytest.approx([(number + 0.5) / 9 for number in (0, 1, 2, 4, 6, 8)])


def test_a_loss_that_is_not_finite_ends_the_run_with_the_last_good_weights(scripted):
    history = scripted(ManySteps(spoil_from=2), [0.5] * 5)
    assert (history.kept, len(history.epochs)) == (2, 2)
    assert "NaN" in history.stopped
    with pytest.raises(InputError, match="first epoch"):
        scripted(ManySteps(spoil_from=0), [0.5])


def test_validation_measures_what_it_says_and_leaves_training_alone():
    pixels, labels = noise_images(50)
    validation, models = Validation(Images.of(pixels, labels), EarlyStopping()), (small_cnn(), small_cnn())
    course = course_of((pixels, labels), epochs=20, threat=Linf(0.1))
    history = fit(models[0], replace(course, validation=validation, threat=None))
    unwatched = fit(models[1], course)
    assert [epoch["loss"] for epoch in history.epochs] == [epoch["loss"] for epoch in unwatched.epochs]
    record = Validator(models[0], course, validation).measure(weights_of(models[0]))
    assert record["clean_accuracy"] == (models[0](pixels).argmax(1) == labels).double().mean()
    assert record["score"] == record["robust_accuracy"] < record["clean_accuracy"] / 2
