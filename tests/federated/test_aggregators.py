import pytest
import torch
from scipy.stats import trim_mean
from sklearn.neighbors import LocalOutlierFactor

import stockade
from stockade.core import catalogue
from stockade.federated.anomaly import SpectralAnomaly
from stockade.federated.averages import CoordinateMedian, FedAvg, Krum, NormClipping, TrimmedMean
from stockade.federated.baffle import Baffle, error_profile, outlier_factor
from stockade.federated.default import AutoAggregate
from stockade.federated.histories import Auror, FoolsGold
from stockade.federated.roles import Round
from stockade.federated.server import Reply, Server

SCALARS = [[0], [1], [3], [7], [100]]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def decide(method, rows, counts=None, clients=None, **rest):
    rows = torch.as_tensor(rows).float()
    counts = torch.tensor(counts or [1] * len(rows))
    return method.aggregate(Round(rows, clients or list(range(len(rows))), counts, **rest))


def test_fedavg_weighs_by_count():
    assert decide(FedAvg(), [[1], [4]], [3, 1]).update.item() == 1.75


def test_clipping_takes_one_norm_and_adds_its_noise_once():
    assert decide(NormClipping(bound=1), [[3, 4], [0.3, 0.4]]).update.tolist() == pytest.approx([0.45, 0.6])
    for count in (2, 9):
        noise = decide(NormClipping(bound=2, noise=0.1), torch.zeros(count, 100_000)).update
        assert noise.std() == pytest.approx(0.2, rel=0.01)
    first, second = (decide(NormClipping(bound=1), [[1], [2], [3], [last]]).update for last in (1e30, -1e30))
    assert (first - second).item() == pytest.approx(2 / 4)


def test_krum_counts_the_right_neighbours():
    decision = decide(Krum(attackers=1), SCALARS)
    assert (decision.scores.tolist(), decision.update.item()) == (pytest.approx([10, 5, 13, 52, 18058]), 1)
    assert decide(Krum(attackers=1, multi=True), SCALARS).update.item() == 2.75
    with pytest.raises(stockade.InputError, match="needs 7"):
        decide(Krum(attackers=2), SCALARS)


def test_the_median_averages_the_middle_pair():
    rows = torch.tensor([[1, 10], [2, 40], [3, 20], [1000, -1000]])
    assert [decide(CoordinateMedian(), sign * rows).update.tolist() for sign in (1, -1)] == [[2.5, 15], [-2.5, -15]]


def test_the_trimmed_mean_is_scipys():
    assert decide(TrimmedMean(), SCALARS).update.item() == pytest.approx(11 / 3)
    rows = torch.randn(13, 70_000)
    for beta in (0, 0.1, 0.3):
        assert torch.allclose(
            decide(TrimmedMean(beta=beta), rows).update, torch.tensor(trim_mean(rows, beta)), atol=1e-6
        )


def test_foolsgold_pardons_and_remembers_by_id():
    rows, memory = [[1, 0, 0], [1, 0, 0], [0.6, 0.8, 0], [0, 0, 1]], {}
    assert decide(FoolsGold(), rows, memory=memory).weights.tolist() == pytest.approx([0, 0, 0.5, 0.5])
    later = decide(FoolsGold(), torch.zeros(4, 3), clients=[3, 0, 2, 1], memory=memory)
    assert later.weights.tolist() == pytest.approx([0.5, 0, 0.5, 0])
    assert not decide(FoolsGold(), rows[:2]).update.any()


def test_auror_bans_the_minority_and_starts_again():
    rows = 0.001 * torch.randn(10, 100)
    assert decide(Auror(rounds=1), rows).weights.all()
    rows[:3, 20:25] += 0.1
    assert Auror().marks(rows)[0].nonzero()[:, 0].tolist() == [20, 21, 22, 23, 24]
    server = Server({"w": torch.zeros(100)}, Auror(rounds=2))
    records = [
        server.conclude({at: Reply({"w": server.weights["w"] + rows[at]}) for at in range(10)}) for _ in range(3)
    ]
    assert [record["outcome"] for record in records] == ["accepted", "restarted", "accepted"]
    assert torch.allclose(server.weights["w"], rows[3:].mean(0), atol=1e-6)


@pytest.mark.parametrize("rule", ["mean", "mad"])
def test_the_autoencoder_finds_what_no_norm_would(rule):
    basis, memory = torch.linalg.qr(torch.randn(50, 50)).Q, {}
    honest = torch.randn(508, 3) @ basis[:3] + 0.01 * torch.randn(508, 50)
    method = SpectralAnomaly(rule=rule, hidden=64, latent=8)
    method.rehearse(honest[:500], memory)
    rows = torch.cat([honest[500:], basis[3:5] * honest[500:].norm(dim=1).median()])
    assert (decide(method, rows, memory=memory).weights == 0).tolist() == [False] * 8 + [True] * 2


@pytest.mark.parametrize("kind", ["none", "lone", "colluding"])
def test_the_default_rejects_odd_weights_and_shared_oddness_at_any_norm(kind):
    memory, scales = {}, torch.logspace(-3, 0, 4000)
    shared = 0.7 * scales * torch.randn(4000)
    for _ in range(4):
        rows = scales * torch.randn(15, 4000)
        if kind == "lone":
            rows[0, :9] += 0.3
        elif kind == "colluding":
            rows[:3] = 0.7 * rows[:3] + shared
        decision = decide(AutoAggregate(), rows * torch.logspace(0, 1, 15)[:, None], memory=memory)
    assert (decision.weights == 0).nonzero()[:, 0].tolist() == {"none": [], "lone": [0], "colluding": [0, 1, 2]}[kind]


def test_the_outlier_factor_is_scikit_learns():
    points = torch.randn(16, 6).double()
    expected = -LocalOutlierFactor(10, novelty=True).fit(points[1:]).score_samples(points[:1])[0]
    assert outlier_factor(points[0], points[1:], 10) == pytest.approx(expected)
    assert error_profile(torch.tensor([0, 1, 1, 1]), torch.tensor([0, 0, 1, 2]), 3).tolist() == [
        0.25,
        0,
        0.25,
        0,
        0.5,
        0,
    ]


def test_a_validator_objects_to_an_unusual_change_and_seldom_to_a_usual_one():
    def vote(shift, known=21):
        changes = 0.01 * torch.randn(22, 20).double()
        changes[-1, :2] += shift
        return Baffle().objects(dict(enumerate(changes.cumsum(0))), list(range(21))[-known:], 21)

    assert all(vote(0.2) for _ in range(20))
    assert sum(vote(0) for _ in range(200)) < 10
    assert vote(0.2, known=20) is None


def test_a_model_that_is_voted_down_changes_nothing():
    server, reply = Server({"w": torch.zeros(2)}, FedAvg(), Baffle(quorum=2)), {0: Reply({"w": torch.ones(2)})}
    assert server.conclude(reply, lambda *_: [True, True, False])["outcome"] == "voted down"
    assert (server.weights["w"].tolist(), server.accepted) == ([0, 0], [])
    assert server.conclude(reply, lambda *_: [True, None, None])["outcome"] == "not validated"
    assert (server.weights["w"].tolist(), server.accepted) == ([1, 1], [2])


@pytest.mark.parametrize("name", sorted(set(catalogue.ids("aggregator")) - {"spectral-anomaly"}))
def test_broken_replies_neither_stop_nor_change_a_round(name):
    start = {"w": torch.zeros(2, 3), "running_var": torch.ones(2), "steps": torch.tensor(4)}
    good = {at: Reply(start | {"w": torch.randn(2, 3), "steps": torch.tensor(9)}, 5) for at in range(6)}
    changes = torch.full((2, 3), torch.nan), torch.ones(3, 2), torch.ones(2, 3).long(), torch.ones(2, 3).double() * 1e99
    bad = [Reply(start | {"w": one}) for one in changes] + [None, Reply("text"), Reply({"w": start["w"]})]
    bad += [Reply(start, count) for count in (None, -1, float("nan"), "7", [1], 10**400)]
    clean, troubled = (Server(start, catalogue.method_class(name)()) for _ in range(2))
    clean.conclude(good)
    assert len(troubled.conclude(dict(enumerate(bad, -20)) | good)["dropped"]) == len(bad)
    assert all(torch.equal(clean.weights[key], troubled.weights[key]) for key in start)
    assert clean.weights["steps"] == 4
    assert clean.weights["w"].any()
    assert troubled.conclude({0: None})["outcome"] == "too few replies"
    huge = {at: Reply(start | {"w": torch.full((2, 3), 3e38), "running_var": -torch.ones(2) * 99}) for at in (6, 7)}
    troubled.conclude(good | huge)
    assert troubled.weights["w"].isfinite().all()
    assert (troubled.weights["running_var"] >= 0).all()
