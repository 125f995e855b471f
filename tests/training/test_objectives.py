"""Each objective's known answers."""

from dataclasses import replace

import pytest
import torch
from lessons import (
    WORST,
    batch_of,
    course_of,
    gradient_is_exact,
    learner_of,
    loss_of,
    noise_images,
    same,
    toy,
    weights_of,
)
from torch import nn
from toys import linear, small_cnn

from stockade import InputError, Linf
from stockade.attacks.ascent import Walk
from stockade.core.classifier import Classifier
from stockade.core.model import Model
from stockade.training.edits import apply_edit
from stockade.training.loop import fit
from stockade.training.objectives.adt import Adt
from stockade.training.objectives.ensembles import Dverge, EnsembleAt
from stockade.training.objectives.llr import Llr
from stockade.training.objectives.many_steps import Alp, Mart, PgdAt, Trades
from stockade.training.objectives.mma import Mma
from stockade.training.objectives.one_step import FastAt, FgsmAt, KurakinAt, NFgsm, Standard
from stockade.training.objectives.paced import CurriculumAt, Dart, Fat, Gairat, stationarity
from stockade.training.objectives.recycling import Atta, FreeAt, Yopo
from stockade.training.shifting import Shift

CLEAN, ATTACKED = 0.513015, 0.644397


def offsets(objective, model, batch):
    return (objective.craft(model, batch) - batch.clean).flatten(1)


def passes(layer):
    calls = []
    layer.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (Standard(), CLEAN),
        (FgsmAt(), 0.578706),
        (FgsmAt(alpha=1), CLEAN),
        (PgdAt(), ATTACKED),
        (PgdAt(mode="train"), ATTACKED),
        (Alp(), 0.601206),
        (Alp(weight=0), (CLEAN + ATTACKED) / 2),
        (Trades(beta=0), CLEAN),
        (NFgsm(noise=0), ATTACKED),
        (Dart(tolerance=0), ATTACKED),
        (Fat(tau=10), ATTACKED),
        (Gairat(burn_in=2), ATTACKED),
        (Mma(reach=1), 0.171005),
        (Llr(weight=0, mu=0), CLEAN),
        (EnsembleAt(), 0.578706),
    ],
    ids=repr,
)
def test_the_toy_loss(objective, expected):
    assert loss_of(objective, *toy()) == pytest.approx(expected, abs=2e-6)


def test_pgd_at_finds_the_worst_point_from_any_start_and_starts_at_random():
    model, batch = toy(copies=50)
    assert torch.allclose(PgdAt().craft(model, batch), WORST)
    assert len(offsets(PgdAt(steps=1, step_size=0.01), model, batch).unique()) > 50
    assert loss_of(PgdAt(), *toy(eps=0)) == pytest.approx(CLEAN, abs=1e-6)


def test_kurakin_moves_half_the_batch_by_random_amounts_without_the_labels():
    model, batch = toy(copies=400)
    sizes = offsets(KurakinAt(), model, batch).abs().amax(1)
    moved = sizes[sizes > 0]
    assert len(moved) == 200
    assert len(moved.unique()) > 190
    assert 0.18 < moved.max() <= 0.2
    assert moved.mean() == pytest.approx(0.0723, abs=0.01)  # of a half normal cut off at two deviations
    _, relabelled = toy(copies=400)
    assert torch.equal(sizes, offsets(KurakinAt(), model, replace(relabelled, labels=batch.labels * 0)).abs().amax(1))
    assert (offsets(KurakinAt(), model, batch)[:200].sign() == torch.tensor([-1, 1])).all()
    model, pair = toy(copies=2)
    assert KurakinAt().score(model, pair, torch.cat([WORST, pair.clean[1:]])).item() == pytest.approx(
        0.543334, abs=1e-6
    )


def test_fast_at_takes_one_long_step_from_its_random_start(monkeypatch):
    model, batch = toy()
    monkeypatch.setattr(Linf, "random_point", lambda self, clean, noise: clean + torch.tensor([0.1, -0.1]))
    calls = passes(model)
    crafted = FastAt().craft(model, batch)
    FastAt().score(model, batch, crafted)
    assert (crafted - batch.clean).flatten().tolist() == pytest.approx([-0.025, 0.025], abs=1e-6)
    assert len(calls) == 2


def test_n_fgsm_is_not_projected():
    moves = offsets(NFgsm(), *toy(copies=2000))
    assert 0.29 < moves.abs().max() <= 0.3 + 1e-6
    assert moves.mean(0).tolist() == pytest.approx([-0.1, 0.1], abs=0.01)


def test_trades_takes_its_divergence_from_the_clean_image_with_gradients_through_both():
    model, batch = toy()
    assert Trades().score(model, batch, WORST).item() == pytest.approx(0.578941, abs=2e-6)
    assert gradient_is_exact(Trades(), model, batch, WORST)


def test_the_attack_of_trades_reaches_the_edge_and_ignores_the_labels():
    model, batch = toy(copies=20)
    moves = offsets(Trades(), model, batch)
    assert torch.allclose(moves.abs(), torch.tensor(0.1))
    assert torch.equal(moves, offsets(Trades(), model, replace(toy(copies=20)[1], labels=batch.labels * 0)))


def test_mart():
    model, batch = toy()
    assert loss_of(Mart(), model, batch) == pytest.approx(1.3153, abs=1e-3)
    assert loss_of(Mart(beta=0), model, batch) == pytest.approx(2 * ATTACKED, abs=1e-3)
    assert gradient_is_exact(Mart(), model, batch, WORST)


@pytest.mark.parametrize("objective", [Mart(), Trades()], ids=repr)
def test_a_zero_probability_leaves_the_loss_and_its_gradient_finite(objective):
    model, batch = linear([[0, 0], [1, -2]], [1000, 0]), toy()[1]
    loss = objective.score(model, batch, objective.craft(model, batch))
    loss.backward()
    assert loss.isfinite()
    assert model[1].weight.grad.isfinite().all()


def test_the_curriculum_mixes_all_the_levels_so_far():
    objective = CurriculumAt(step_size=0.02, random_start=False)
    sizes = offsets(objective, *toy(copies=8, done=3.5 / 8)).abs().amax(1)
    assert sizes.tolist() == pytest.approx([0, 0, 0.02, 0.02, 0.04, 0.04, 0.06, 0.06], abs=1e-6)
    assert loss_of(CurriculumAt(), *toy(done=0.1)) == pytest.approx(CLEAN, abs=1e-6)
    assert not offsets(CurriculumAt(), *toy(copies=8, done=0.5))[0].any()
    assert [objective.level(toy(done=done / 16)[1]) for done in range(17)] == [*sorted([*range(8)] * 2), 7]


def test_a_patient_curriculum_moves_on_from_the_best_weights_of_a_level():
    class Scripted:
        scores = iter([0.3, 0.5, 0.4, 0.5, 0.1])

        def accuracy_under(self, attack, weights):
            steps.append(attack and attack.steps)
            return next(self.scores)

    objective, (model, batch), steps = CurriculumAt(patience=2), toy(), []
    learner = learner_of(model, batch, objective)
    for epoch in range(5):
        model[1].bias.data[0] += 1
        objective.after_epoch(learner, Scripted())
        assert model[1].bias[0] == [1, 2, 3, 2, 3][epoch]
    assert steps == [None, None, None, None, 1]


def test_mma_trains_at_the_boundary_and_remembers_where_it_is():
    model, batch = toy()
    assert loss_of(Mma(reach=2), model, batch) == pytest.approx(0.633, abs=1e-3)
    assert batch.memory["radii"].item() == pytest.approx(0.1333, abs=1e-3)
    wrong = replace(batch, labels=batch.labels * 0)
    assert loss_of(Mma(), model, wrong) == pytest.approx(loss_of(Standard(), model, wrong))
    assert batch.memory["radii"].item() == 0


@pytest.mark.parametrize("copies", [1, 7])
def test_darts_measure_of_convergence(copies):
    model, batch = toy(copies=copies)
    for point, expected in ((batch.clean, 0.120394), (WORST.expand_as(batch.clean), 0)):
        walk = Walk(batch, point)
        walk.gradient = Classifier(model).slope(point, batch.attack_loss).gradient
        assert stationarity(walk).tolist() == pytest.approx([expected] * copies, abs=1e-6)


def test_dart_stops_early_only_while_training_is_young():
    objective = Dart(tolerance=1e6, random_start=False)
    assert offsets(objective, *toy(done=0.5)).abs().max() == pytest.approx(0.025, abs=1e-6)
    assert offsets(objective, *toy(done=0.9)).abs().max() == pytest.approx(0.1, abs=1e-6)


def test_adt_learns_a_distribution_inside_the_ball():
    model, batch = toy()
    mu, _ = Adt(entropy=0).distribution(Classifier(model), batch)
    assert mu.flatten().tolist() == pytest.approx([-2.1, 2.1], abs=1e-5)
    first, second = (offsets(Adt(), model, batch) for _ in range(2))
    assert first.abs().max() <= 0.1 + 1e-6
    assert not torch.equal(first, second)
    assert Adt(entropy=100).distribution(Classifier(model), toy(copies=50)[1])[0].abs().mean() < 0.6


@pytest.mark.parametrize(("tau", "done", "expected"), [(0, 1, 0.15), (1, 0, 0.2), (None, 0.3, 0.15), (None, 0.5, 0.2)])
def test_fat_stops_tau_steps_after_the_first_mistake_and_keeps_the_order(tau, done, expected):
    model, batch = toy(eps=0.3, copies=3, done=done)
    batch.clean[1] = torch.tensor([0.7, 0.2])  # never misclassified
    moves = offsets(Fat(tau=tau, step_size=0.05, random_start=False), model, batch)
    assert moves[:, 1].tolist() == pytest.approx([expected, 0.3, expected], abs=1e-6)


def test_gairat_weighs_by_the_steps_that_an_image_held():
    weights = Gairat().weights(torch.tensor([0.0, 3, 5, 10]))
    assert weights.tolist() == pytest.approx([0.999665, 0.880797, 0.119203, 6.144e-6], rel=1e-4)
    model, batch = toy(eps=0.2, copies=2)
    assert Gairat(step_size=0.05, random_start=False).craft(model, batch)[1].tolist() == pytest.approx([0.880797] * 2)
    crafted = torch.cat([WORST, batch.clean[:1]]), torch.tensor([3.0, 1])
    assert Gairat().score(model, batch, crafted).item() == pytest.approx((3 * ATTACKED + CLEAN) / 4, abs=1e-6)


def test_llr():
    model, batch = toy(copies=20)
    assert torch.allclose(offsets(Llr(), model, batch).abs(), torch.tensor(0.1))
    assert (offsets(Llr(), model, batch)[:, 0] > 0).any()  # the gap, unlike the loss, peaks on both sides
    model, batch = toy()
    assert Llr().score(model, batch, WORST).item() == pytest.approx(0.918147, abs=1e-5)
    assert gradient_is_exact(Llr(), model, batch, WORST)


def test_free_at_updates_on_every_replay_and_carries_the_perturbation_over():
    model, batch = toy(copies=3)
    learner, calls = learner_of(model, batch, FreeAt(replays=4)), passes(model)
    assert learner.step(batch) == pytest.approx((CLEAN + 3 * ATTACKED) / 4, abs=1e-6)
    assert (len(calls), learner.updates) == (4, 4)
    assert learner.step(toy(copies=2)[1]) == pytest.approx(ATTACKED, abs=1e-6)
    assert learner.step(toy(copies=4)[1]) < ATTACKED - 1e-3


def test_free_at_counts_replays_as_epochs_and_without_a_budget_is_standard():
    models = small_cnn(), small_cnn()
    for model, objective in zip(models, (FreeAt(replays=1), Standard()), strict=True):
        fit(model, course_of(noise_images(), objective, threat=Linf(0), batch_size=8))
    assert same(*map(weights_of, models))
    assert course_of(noise_images(32), FreeAt(), epochs=16, batch_size=8).batches == 8


def test_yopo_with_one_inner_step_walks_as_pgd_does_and_averages_the_gradients():
    pixels, labels = noise_images(8)
    seen, gradients, reference = [], [], small_cnn().train()

    class Watched(Yopo):
        def score(self, model, batch, crafted):
            seen.append(crafted)
            return super().score(model, batch, crafted)

    model, batch = small_cnn(), batch_of(pixels, labels, Linf(0.1))
    learner = learner_of(model, batch, Watched(inner=1), rate=1.0)
    assert learner.sites
    first, last = passes(model[0]), passes(model[-1])
    learner.step(batch)
    assert (len(first), len(last), learner.updates) == (9, 5, 1)
    expected = PgdAt(steps=4, step_size=0.025, mode="train").craft(reference, batch_of(pixels, labels, Linf(0.1)))
    assert (seen[-1] != expected).float().mean() < 0.01
    for points in seen:
        gradients += torch.autograd.grad(Standard().score(reference, batch, points), reference[0].weight)
    assert torch.allclose(reference[0].weight - model[0].weight, torch.stack(gradients).mean(0), atol=1e-5)


def test_atta_goes_on_from_the_last_epoch_with_the_right_image():
    model, batch = toy(copies=6)
    data = batch.clean, torch.tensor([1, 0, 1, 0, 0, 1])
    stores = []

    class Watched(Atta):
        def score(self, model, batch, crafted):
            stores.append(batch.memory["offsets"].flatten(1)[:, 1].tolist())
            return super().score(model, batch, crafted)

    objective = Watched(step_size=0.025, random_start=False, reset=5)
    fit(model, course_of(data, objective, rate=1e-30, epochs=6, batch_size=2, threat=Linf(0.1)))
    signs = 2 * data[1] - 1
    for epoch, size in enumerate([0.025, 0.05, 0.075, 0.1, 0.1, 0.025]):
        assert stores[3 * epoch + 2] == pytest.approx((signs * size).tolist(), abs=2e-4)


def test_a_shift_writes_back_where_it_reads():
    pixels, labels = noise_images(shape=(2, 8, 16))
    shift = Shift.drawn(pixels, batch_of(pixels, labels, Linf(0)).noise)
    frames = shift.write(torch.full((33, 2, 10, 18), -1.0), pixels)
    assert torch.equal(shift.read(frames), pixels)
    assert (frames == -1).sum() == frames.numel() - pixels.numel()


def test_ensemble_at_picks_each_source_equally_and_follows_its_own_answer():
    sources = linear([[0, 0], [1, 1]], [0, 0]), linear([[0, 0], [1, 1]], [5, 0])
    model, batch = toy(teachers=tuple(map(Classifier, sources)))
    torch.manual_seed(0)
    signs = torch.cat([offsets(EnsembleAt(), model, batch).sign() for _ in range(300)])
    kinds, counts = signs.unique(dim=0, return_counts=True)
    assert kinds.tolist() == [[-1, -1], [-1, 1], [1, 1]]
    assert counts.min() > 75


def test_ensemble_at_never_changes_its_sources():
    source = small_cnn(seed=1)
    before = weights_of(source)
    fit(small_cnn(), course_of(noise_images(), EnsembleAt(), threat=Linf(0.1), teachers=(source,), batch_size=4))
    assert same(before, weights_of(source))


def ensemble():
    model, batch = toy(eps=0, copies=2)
    model = Model(model)
    apply_edit(Dverge(), model, batch.clean)
    return model, batch


def test_a_dverge_member_learns_from_every_member_but_itself():
    model, batch = ensemble()
    assert loss_of(Dverge(), model, batch) == pytest.approx(3 * 2 * CLEAN, abs=1e-5)
    assert loss_of(Dverge(adversarial=True), model, batch) == pytest.approx(3 * 3 * CLEAN, abs=1e-5)
    points = [batch.clean.clone().requires_grad_() for _ in range(3)]
    model.network[1].weight.data.zero_()
    model.edits[0].others[0][1].weight.data.zero_()  # now only the last member can see an image
    Dverge().score(model, batch, [(point, None) for point in points]).backward()
    assert [bool(point.grad.any()) for point in points] == [True, True, False]


def test_dverge_distils_features_and_averages_probabilities():
    network, (_, batch) = nn.Sequential(nn.Identity()), toy()
    distilled = Dverge().distil(network, network[0], batch, torch.tensor([[[[0.0, 1.0]]]]))
    assert torch.allclose(distilled, WORST)
    model, batch = ensemble()
    model.network[1].bias.data[0] = 1000
    assert model(batch.clean).exp()[0, 1].item() == pytest.approx(2 / 3 * torch.tensor(0.4).sigmoid().item(), abs=1e-6)
    with pytest.raises(InputError, match="between 2"):
        Dverge(members=1)
