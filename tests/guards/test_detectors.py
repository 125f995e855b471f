"""Detectors' scores against figures worked by hand."""

import math

import pytest
import torch
from guarding import context_of, image
from sklearn.ensemble import RandomForestClassifier
from torch import nn
from toys import CENTRE, Calls, linear, model_a, small_cnn

from stockade.core.guarded import State
from stockade.guards.distances import Kde, OpenMax
from stockade.guards.fitting import threshold_for
from stockade.guards.heads import fit_forest, fit_logistic, forest_score, highest_rank
from stockade.guards.inconsistency import (
    DropoutUncertainty,
    FeatureSqueezing,
    Magnet,
    StyleInconsistency,
    TransformInconsistency,
    jensen_shannon,
)
from stockade.guards.layered import Lid, Mahalanobis, MultiLid
from stockade.guards.mmd import Mmd
from stockade.guards.noise_tests import LogOdds, TwoCriteria

MODEL_A = model_a()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_threshold_is_the_conformal_order_statistic():
    assert threshold_for(torch.arange(1.0, 100)[torch.randperm(99)], 0.05)[0] == 95


def test_kde_reads_the_hidden_layer_and_the_predicted_class():
    kept = {
        "references": torch.tensor([[0.0], [1], [0]]),
        "owners": torch.tensor([0, 0, 1]),
        "sigma": torch.tensor(1.0),
    }
    scores = Kde().score(
        torch.tensor([0.0, 100]).view(2, 1, 1, 1), context_of(linear([[0], [0]], [1, 0]), State({"head": "1"}, **kept))
    )
    assert scores.tolist() == pytest.approx([-math.log(0.6839), 99**2 + math.log(2)], rel=1e-3)


@pytest.mark.parametrize("scale", [1, 7])
def test_lid_and_multi_lid(scale):
    kept = {"layer0": scale * torch.tensor([[4.0], [1], [9], [-2]]), "layer1": torch.rand(4, 2)}
    context = context_of(linear([[0], [0]], [1, 0]), State({"layers": ["0"]}, **kept))
    assert Lid(neighbours=3).measurements(image([[0]]), context)[0, 0].item() == pytest.approx(1.4427, abs=1e-4)
    assert MultiLid(neighbours=3).measurements(image([[0]]), context)[0, :3].tolist() == pytest.approx(
        [1.386, 0.693, 0], abs=1e-3
    )


def test_mahalanobis_shares_one_covariance_and_a_nudge_lowers_it():
    own = torch.tensor([[1.0, 0], [-1, 0], [0, 2], [0, -2]])
    rows, labels = torch.cat([own, own + torch.tensor([10, 0])]), torch.arange(8) // 4
    whitening, means = Mahalanobis.gaussians(rows, labels, 3)
    kept = {"whitening0": whitening, "means0": means, "whitening1": torch.eye(2), "means1": torch.zeros(1, 2)}
    context = context_of(linear([[1, 0], [0, 1]], [0, 0]), State({"layers": ["0"]}, **kept))
    plain, nudged = (Mahalanobis(nudge=e).measurements(image([[1, 2]]), context)[0, 0].item() for e in (0, 0.1))
    assert (plain, nudged) == pytest.approx((4, 0.9**2 / 0.5 + 1.9**2 / 2))


def test_openmax_revises_the_logits_by_rank():
    revised = OpenMax(top=2).revised(torch.tensor([[3.0, 1]]), torch.tensor([[0.5, 0.2]]))
    assert revised.softmax(1)[0].tolist() == pytest.approx([0.377, 0.207, 0.416], abs=1e-3)


def test_mmd_is_unbiased_and_keeps_its_level():
    points = torch.tensor([0.0, 0, 1, 1])
    kernel = (-((points - points[:, None]) ** 2) / 2).exp().fill_diagonal_(0)
    assert Mmd.discrepancies(kernel, 1 - points[None]).item() == pytest.approx(0.7869, abs=1e-4)

    def p_value(shift):
        state = State(references=torch.randn(30, 4))
        return Mmd(shuffles=99).p_value(torch.randn(20, 1, 2, 2) + shift, context_of(state=state)).item()

    assert 2 <= sum(p_value(0) <= 0.05 for _ in range(200)) <= 20
    assert p_value(3) == pytest.approx(0.01)


def test_the_heads_equal_scikit_learns():
    rows = torch.randn(300, 4) * torch.tensor([1, 100, 1, 1]) + 5
    labels = (rows[:, 0] + rows[:, 1] / 100 + torch.randn(300) / 3 > 5).long()
    expected = RandomForestClassifier(7, random_state=3).fit(rows, labels).predict_proba(rows + 0.1)[:, 1]
    assert forest_score(rows + 0.1, State(**fit_forest(rows, labels, 7, 3))).tolist() == pytest.approx(expected)
    head = fit_logistic(rows, labels)
    assert ((rows @ head[:-1] + head[-1] > 0) == labels).float().mean() > 0.88


def test_ranks_take_the_highest_statistic_and_the_lowest_of_ties():
    clean = torch.tensor([[1.0, 2, 2, 4], [10, 20, 30, 40]])
    assert highest_rank(torch.tensor([[2.0, 0], [0, 35]]), clean).tolist() == [0.25, 0.625]


def test_feature_squeezing_takes_the_largest_change_in_probability():
    model = linear([[0, 0], [3, 5]], [0, -4])
    pixels, squeezed = image([[0.6, 0.2]]), torch.cat([image([[1, 0]]), image([[0.6, 0.6]])])
    expected = (model(squeezed).softmax(1) - model(pixels).softmax(1)).abs().sum(1).max()
    assert FeatureSqueezing().score(pixels, context_of(model)).item() == pytest.approx(expected.item())


def test_dropout_uncertainty_is_the_summed_variance():
    plain = linear([[0], [50]], [25, 0])  # class 1 with the unit, and class 0 without
    own = nn.Sequential(nn.Dropout(0.5), plain).eval()
    for model, layout in ((plain, {"rates": {"1": 0.5}, "last": True}), (own, {"rates": {"0": 0.5}, "last": False})):
        score = DropoutUncertainty(draws=400, rate=0.5).score(image([[1]]), context_of(model, State(layout)))
        assert score.item() == pytest.approx(0.5, abs=0.02)
    assert not own[0].training


def test_transforms_shift_by_whole_pixels_and_include_the_image_itself():
    dot, method, model = torch.zeros(1, 3, 9, 7), TransformInconsistency(), small_cnn()
    dot[..., 4, 3] = 1
    assert torch.allclose(method.moved(dot, 2, -2, torch.zeros(1)), dot.roll((-2, 2), (2, 3)), atol=1e-5)
    assert torch.allclose(method.moved(dot.roll(2, 3), 0, 0, torch.tensor([90.0])), dot.roll(2, 2), atol=1e-5)
    copies = method.copies(dot, context_of(model))
    assert len(copies[0].unique(dim=0)) > 9
    assert torch.allclose(copies[:, 22], model(dot), atol=1e-4)


def test_restyling_moves_mean_and_spread_to_the_donors():
    code, donors = torch.randn(2, 3, 4, 4), torch.rand(2, 2, 3, 1, 1) + 0.1
    assert torch.allclose(StyleInconsistency(share=0).restyled(code, donors), code, atol=1e-6)
    method = StyleInconsistency(share=1)
    assert torch.allclose(method.style(method.restyled(code, donors)), donors, atol=1e-5)


def test_magnet_measures_errors_and_divergences_of_softened_logits():
    far = torch.tensor([[99.0, 0]])
    assert jensen_shannon(far, far.flip(1)).item() == pytest.approx(math.log(2))
    model, state = linear([[0], [40]], [0, 0]), State(net=Calls(None, lambda _, pixels: pixels / 2))
    divergences = [jensen_shannon(torch.tensor([[0, z]]), torch.tensor([[0, z / 2]])).item() for z in (4.0, 1.0)]
    statistics = Magnet().statistics(image([[1]]), context_of(model, state))
    assert statistics[0].tolist() == pytest.approx([0.5, 0.25, *divergences])


def test_log_odds_is_the_signed_gain_of_each_other_class():
    bowl = Calls(
        None, lambda _, x: torch.stack([x.new_ones(len(x)), (x - 0.5).square().sum((1, 2, 3))], 1) + x[:, 0, 0, :1]
    )
    method = LogOdds(sigma=0.1, draws=500)
    assert method.gains(CENTRE, context_of(bowl))[0].tolist() == pytest.approx([0, 0.04], abs=0.005)
    state = State(usual=torch.tensor([[9, 0.02], [1, 0.01]]).expand(2, 2, 2))
    assert method.score(CENTRE, context_of(bowl, state)).item() == pytest.approx(2, abs=0.5)


def test_two_criteria_counts_raw_gradient_steps_up_to_the_cap():
    margin, expected = 0.5, 0
    while margin > 0:  # each step of the cross-entropy takes rate * |w|^2 * (1 - p) off the margin
        margin, expected = margin - 0.003 * 25 / (1 + math.exp(margin)), expected + 1
    with torch.inference_mode():
        assert TwoCriteria(cap=99).steps(CENTRE, context_of(MODEL_A), 0.003, targeted=False) == expected == 16
    assert TwoCriteria(cap=9).steps(CENTRE, context_of(linear([[0] * 4] * 2, [1, 0])), 1, targeted=True) == 9
