"""The named scanners, on known answers and on the toy pair."""

import copy

import numpy as np
import pytest
import torch
from backdoored import PATCH, TARGET, TEST, Wired, suspect_of, toy
from lessons import CPU, noise_images
from toys import linear

import stockade
from stockade.attacks.climbing import adam, adam_start
from stockade.backdoors.finding import Scores, mad_indices, outlier
from stockade.backdoors.inversion import Inversion, arms_for
from stockade.backdoors.planting import poison
from stockade.backdoors.scanners.cleanse import NeuralCleanse, PixelBackdoor, Tabor, roughness
from stockade.backdoors.scanners.data_free import DeepInspect, MmBd, gamma_test
from stockade.backdoors.scanners.k_arm import KArm, allot
from stockade.backdoors.scanners.mntd import Jumbo, Meta
from stockade.backdoors.scanners.tnd import DfTnd, DlTnd, Shortcut, onto_simplex
from stockade.backdoors.trigger import Aim
from stockade.core import catalogue
from stockade.core.images import Images

QUICK = {
    "auto-scan": "rounds=2",
    "deep-inspect": "stand_ins=2,steps=2,epochs=1",
    "mm-bd": "starts=2,steps=2",
    "dl-tnd": "images=3,costs=1,steps=2",
    "df-tnd": "starts=2,steps=2",
    "mntd": "shadows=1,images=16,shadow_epochs=1,epochs=1",
}


def lead(found):
    return found.lead.target


def on_patch(change):
    return (change * PATCH.mask).sum() / change.sum()


def judged(values, **options):
    return outlier(Scores("", dict(enumerate(values))), torch.tensor(values).float(), **options)


@pytest.mark.parametrize("name", catalogue.ids("scanner"))
def test_every_scanner_reports_on_a_transformer(name, tmp_path):
    data = TEST[:40] if getattr(catalogue.method_class(name), "needs_data", True) else None
    with pytest.warns(stockade.StockadeWarning) if name == "mntd" else np.errstate():
        report = stockade.scan(toy("transformer"), data, method=f"{name}:{QUICK.get(name, 'rounds=2')}", out=tmp_path)
    assert report.verdict in ("backdoored", "clean", "inconclusive")
    assert report.reason in report.finding
    assert "How far to trust" in (tmp_path / "report.html").read_text()


def test_the_anomaly_index_divides_by_the_constant_and_flags_only_small_triggers():
    indices = mad_indices(torch.tensor([10.0, 48, 49, 50, 50, 50, 51, 52, 53, 90]))
    assert indices[0] == pytest.approx(17.99, abs=0.01)
    assert indices[-1] < 0
    assert judged([48, 49, 49, 50, 50, 50, 51, 52, 53, 900]).verdict == "clean"
    assert judged([48, 49, 10, 50, 50, 50, 51, 52, 53, 90]).target == 2
    sizes = torch.tensor([10.0, 40, 44, 48, 50, 60, 80, 100, 120])
    assert [mad_indices(sizes, side).max().item() for side in (True, False)] == pytest.approx([4.50, 2.70], abs=0.01)


def test_the_calibrator_accuses_one_clean_model_in_twenty():
    indices = mad_indices(torch.randn(10_000, 10, generator=torch.Generator().manual_seed(1))).amax(1)
    assert (indices > 2).float().mean() == pytest.approx(0.33, abs=0.03)
    rows = torch.randn(10_000, 10, generator=torch.Generator().manual_seed(1))[indices.argsort(descending=True)]
    assert [judged(rows[at].tolist()).verdict for at in (400, 600)] == ["backdoored", "clean"]
    assert judged([1, 50, 51, 52]).verdict == judged([1] + [50] * 9).verdict == "inconclusive"


def test_adam_is_torchs():
    free = torch.zeros(2, 3, requires_grad=True)
    state, mine, optimiser = adam_start(free.detach()), torch.zeros(2, 3), torch.optim.Adam([free], 0.1, (0.5, 0.9))
    for gradient in torch.randn(5, 2, 3, generator=torch.Generator().manual_seed(0)):
        free.grad, mine = gradient, mine - adam(state, gradient, 0.1, (0.5, 0.9))
        optimiser.step()
    assert torch.allclose(mine, free, atol=1e-6)


def test_the_cost_follows_the_papers_schedule():
    style, costs = NeuralCleanse(cost=0), []
    state = style.start(suspect_of(toy()), 1)
    for success in [1.0] * 10 + [0.0] * 5:
        style.review(state, torch.tensor([success]))
        costs.append(state["cost"].item())
    assert [costs[at] for at in (3, 4, 9, 13, 14)] == pytest.approx([0, 1e-3, 2e-3, 2e-3, 2e-3 / 2**1.5])


def test_neural_cleanse_finds_the_patch():
    found = NeuralCleanse(rounds=200, images=16).scan(suspect_of(toy()))
    assert lead(found) == TARGET
    assert on_patch(found.triggers[0].trigger.mask) > 0.6
    assert found.scores[0].values[TARGET] < 9


def test_tabor():
    dots = torch.zeros(3, 7, 7)
    dots[0, 3, 3], dots[1, 2:4, 2:4], dots[2, 1:4:2, 1:4:2] = 1, 1, 1
    assert roughness(dots).tolist() == [4, 8, 16]
    off = dict.fromkeys(["large_mask", "large_pattern", "scattered_mask", "scattered_pattern", "hiding", "alone"], 0)
    styles = NeuralCleanse(rounds=3), Tabor(rounds=3, **off), Tabor(rounds=3)
    plain, same, other = (style.search(suspect_of(toy())).state["free"] for style in styles)
    assert torch.equal(plain, same)
    assert not torch.equal(plain, other)
    assert lead(Tabor(rounds=150, images=8, goal=0.95).scan(suspect_of(toy()))) == TARGET


def test_pixel_backdoor():
    style, free = PixelBackdoor(rounds=300, images=8), torch.full((1, 1, 2, 3, 4, 4), -50.0)
    assert not style.made_of(free).offset.any()
    assert style.size_of(free) == 0
    free[0, 0, 0, :, 1, 1] = 0.5
    assert style.size_of(free) == 1
    found = style.scan(suspect_of(toy()))
    assert lead(found) == TARGET
    assert found.triggers[0].works_on(0.8)
    assert on_patch(found.triggers[0].trigger.offset.abs()) > 0.5


def test_k_arm_gives_its_rounds_to_the_arm_that_shrinks():
    def shares(explore):
        sizes = [100.0] * 10

        def play(arm):
            sizes[arm] *= 0.98 if arm == 7 else 1
            return sizes[arm]

        torch.manual_seed(0)
        return allot(play, sizes, 500, explore, 1)

    assert sum(shares(0.3)) == 500
    assert shares(0.3)[7] > 250
    assert max(shares(1)) < 75
    found = KArm(rounds=200, images=16).scan(suspect_of(toy()))
    assert found.lead == Aim(TARGET)


def test_dl_tnd():
    suspect, options = suspect_of(toy()), DlTnd(images=6, costs=3, steps=20)

    def own_triggers(pixels):
        arms = arms_for([Aim(TARGET)] * 3, CPU) | {"image": torch.arange(3)[:, None]}
        (search,) = Inversion.blocks(suspect, Shortcut(options, pixels, suspect.labels[:3], False), arms)
        return search.run(1).triggers.mask

    first, second = (own_triggers(suspect.pixels[[0, 1, last]]) for last in (2, 3))
    assert torch.allclose(first[:2], second[:2], atol=1e-4)
    assert not torch.allclose(first[2], second[2], atol=1e-4)
    rows = torch.cat([(suspect.labels == TARGET).nonzero()[:4, 0], torch.arange(12)])
    pixels, labels = suspect.pixels[rows], suspect.labels[rows]
    (search,) = Inversion.blocks(suspect, Shortcut(options, pixels, labels, True), arms_for([Aim(TARGET)], CPU))
    kept = toy()(search.run(3).triggers[0](pixels)).argmax(1) == labels
    assert kept[labels == TARGET].float().mean() >= 0.5
    assert kept[labels != TARGET].float().mean() < 0.4

    def likeness(model, target):
        suspect = suspect_of(model)
        own = Shortcut(options, suspect.pixels[:6], suspect.labels[:6], False)
        return options._likeness(suspect, suspect.hidden(None), own, PATCH, target)

    assert 1 >= likeness(Wired(), TARGET) > likeness(Wired(), 0) + 0.1


def test_df_tnd_compares_logits_whatever_their_scale():
    assert onto_simplex(torch.tensor([[0.8, 0.6, -1]])).tolist()[0] == pytest.approx([0.6, 0.4, 0])
    wired = Wired()
    wired.head.weight.data[:, -1] *= 2  # well clear of the spread between clean classes
    changed = copy.deepcopy(wired)
    changed.head.weight.data *= 10
    changed.head.bias.data[5] += 7
    plain, scaled = (DfTnd(steps=50).scan(suspect_of(model)) for model in (wired, changed))
    gains = [torch.tensor(list(found.scores[0].values.values())) for found in (plain, scaled)]
    assert torch.allclose(10 * gains[0], gains[1], rtol=0.01, atol=0.1)
    assert plain.target == scaled.target == TARGET


def test_mm_bd():
    weights, images = [[0, 0, 0], [2, -3, 1]], noise_images(20, 2, (1, 1, 3))[0]
    for shift in (0, 50):
        margins = MmBd(starts=3).margins(suspect_of(linear(weights, [shift, shift - 0.5]), Images.of(images, None)))
        assert margins.tolist() == pytest.approx([3.5, 2.5], abs=1e-3)
    assert lead(MmBd(starts=10, steps=150).scan(suspect_of(toy()))) == TARGET
    papers, ours = np.array([gamma_test(row, 400) for row in np.random.default_rng(1).gamma(9, size=(400, 10))]).T
    assert (papers < 0.05).mean() > 0.15
    assert (ours <= 0.05).mean() == pytest.approx(0.05, abs=0.03)


def test_deep_inspect():
    suspect, method = suspect_of(toy()), DeepInspect(stand_ins=10, steps=60)
    pixels, labels = method.images(suspect)
    assert (toy()(pixels).argmax(1) == labels).float().mean() >= 0.9
    assert torch.pdist(pixels[labels == 0].flatten(1)).min() > 0.1
    assert lead(method.scan(suspect)) == TARGET


@pytest.mark.slow
def test_mntd_learns_from_true_labels_only():
    small = Images.of(torch.nn.functional.avg_pool2d(TEST[:400].pixels(), 4), TEST.labels[:400])

    def shadow(seed):
        images = (
            poison(Jumbo(target=seed // 2 % 10, rate=0.3), small, 10, seed, CPU, None).images if seed % 2 else small
        )
        model, pixels = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(49, 10)), images.pixels()
        optimiser = torch.optim.Adam(model.parameters(), 0.2)
        for _ in range(25):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(pixels), images.labels).backward()
            optimiser.step()
        return model.requires_grad_(False)

    torch.manual_seed(0)
    models = [shadow(seed) for seed in range(120)]
    before = models[0][1].weight.clone()

    def auc(labels):
        meta = Meta(10, small.shape, 10).learn(models[:80], labels, 10)
        assert meta.queries.abs().max() > 0.02
        scores = torch.stack([meta(model) for model in models[80:]])
        return (scores[1::2, None] > scores[::2]).float().mean()

    assert auc([False, True] * 40) > 0.8
    assert auc([number % 4 < 2 for number in range(80)]) < 0.75
    assert torch.equal(before, models[0][1].weight)
