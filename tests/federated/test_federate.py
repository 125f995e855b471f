import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from backdoored import TEST, TRAIN
from lessons import course_of, shaded_images
from torch import nn

import stockade
from stockade.backdoors.trigger import Aim
from stockade.cli import main
from stockade.core import catalogue
from stockade.core.borrowing import copy_of
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.federated.attacks import ModelReplacement, SybilBackdoor
from stockade.federated.averages import FedAvg
from stockade.federated.histories import FoolsGold
from stockade.federated.server import Reply, Server
from stockade.federated.simulation import Simulation, shares
from stockade.reports.examples import write_set

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")
SMALL = Images.of(*shaded_images(120))


def simulation(network, clients, aggregator=None, **rest):
    model, course = Model(network), course_of((clients[0].pixels(), clients[0].labels), batch_size=1000, classes=10)
    course = replace(course, recipe=replace(course.recipe, augment=False))
    server = Server(model.state_dict(), aggregator or FedAvg())
    rest = {"rounds": 1, "taking_part": len(clients), "tested": clients[0]} | rest
    return Simulation(model=model, server=server, clients=clients, course=course, **rest)


def federate(model="mlp", data=TRAIN[:2000], **options):
    options = {"clients": 10, "rounds": 14, "test_data": TEST[:500], "mean": 0.3, "std": 0.7} | options
    return stockade.federate(model, data, **options)


@pytest.mark.parametrize("alpha", [None, 0.5, 0.001])
def test_every_image_goes_to_one_client(alpha):
    parts = shares(TRAIN, 20, alpha, 0)
    assert sorted(torch.cat([part.indices for part in parts]).tolist()) == list(range(len(TRAIN)))
    assert min(map(len, parts)) >= 2
    commonest = torch.stack([part.labels.bincount().max() / len(part) for part in parts]).mean()
    assert commonest < 0.16 if alpha is None else commonest > 0.3


def test_a_round_of_full_batches_is_one_step_on_all_the_data():
    network = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    twin = copy_of(network)
    list(simulation(network, [SMALL[:10], SMALL[10:50], SMALL[50:]]).run())
    F.cross_entropy(twin(SMALL.pixels()), SMALL.labels).backward()
    assert torch.allclose(network[1].weight, twin[1].weight - 0.1 * twin[1].weight.grad, atol=1e-6)


def test_with_idle_honest_clients_the_attackers_model_replaces_the_servers():
    def replies(attack):
        torch.manual_seed(0)
        network = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(192, 3))
        run = simulation(network, [SMALL[:10], SMALL[10:50], SMALL[50:]], attack=attack, attackers=[1])
        return run.server, run.replies(1)

    (server, boosted), (_, plain) = replies(ModelReplacement(epochs=1)), replies(SybilBackdoor())
    assert torch.equal(*(one[1].weights["network.0.running_var"] for one in (boosted, plain)))
    server.conclude({0: Reply(server.weights, 10), 1: boosted[1], 2: Reply(server.weights, 70)})
    assert torch.allclose(server.weights["network.2.weight"], plain[1].weights["network.2.weight"], atol=1e-5)
    server, bounded = replies(ModelReplacement(bound=0.5, epochs=4))
    norms = [server.update_of(bounded[client].weights).norm() for client in range(3)]
    assert norms[1] <= 0.5001 * (norms[0] + norms[2]) / 2


def test_a_disguise_lowers_the_cosine_and_keeps_the_sum():
    updates = torch.ones(3, 50) + 0.1 * torch.randn(3, 50)
    disguised = SybilBackdoor(disguise=1).submitted(updates, None, 1)
    assert torch.allclose(disguised.sum(0), updates.sum(0), atol=1e-5)
    assert abs(F.cosine_similarity(disguised[0], disguised[1], dim=0)) < 0.1


def test_foolsgold_stops_sybils_that_flip_a_class():
    def last(aggregator):
        torch.manual_seed(0)
        clients = [TRAIN[TRAIN.labels == label][:100] for label in range(10)]
        clients += [TRAIN[TRAIN.labels == 1][start : start + 70] for start in range(100, 450, 70)]
        attack = {"attack": SybilBackdoor(trigger="none", source=1), "attackers": range(10, 15), "aim": Aim(7, 1)}
        network = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
        run = simulation(network, clients, aggregator, rounds=25, tested=TEST[:300], **attack)
        return list(replace(run, course=replace(run.course, recipe=replace(run.course.recipe, rate=0.05))).run())[-1]

    plain, defended = last(FedAvg()), last(FoolsGold())
    assert defended["attack_success"] < 0.1 < 0.8 < plain["attack_success"]
    assert sum(defended["weights"][10:]) < 0.05


def test_one_replacement_takes_under_fedavg_and_not_under_the_median():
    options = {"attack": "model-replacement:epochs=12", "attackers": 0.1, "rounds": 8, "target": "Bag"}
    plain, robust = (federate(method=method, **options).rounds for method in ("fedavg", "coordinate-median"))
    assert max(plain[2]["attack_success"], robust[3]["attack_success"]) < 0.2 < 0.8 < plain[3]["attack_success"]


@pytest.mark.slow
@pytest.mark.parametrize("dirichlet", [None, 0.5])
def test_the_default_stops_a_backdoor_that_fedavg_takes(dirichlet):
    options = {"attack": "sybil-backdoor:trigger=blend,epochs=4", "dirichlet": dirichlet, "target": 8, "clients": 15}
    options |= {"mean": None, "std": None}
    plain, robust = federate(method="fedavg", **options), federate(**options)
    assert robust.highest_late_success < 0.15 < 0.7 < plain.attack_success
    assert robust.accuracy > 0.6
    assert robust.honest_rejected < 0.15 < 0.9 < robust.attackers_rejected


@pytest.mark.parametrize("name", catalogue.ids("aggregator"))
def test_every_aggregator_runs_and_saves_its_model(name, tmp_path):
    method = {"spectral-anomaly": ":updates=20,hidden=8,latent=2,epochs=2", "auror": ":rounds=1"}.get(name, "")
    options = {"clients": 6, "fraction": 0.9, "rounds": 3, "attack": "sybil-backdoor", "out": tmp_path}
    report = stockade.federate("small-cnn-4", SMALL, method=name + method, **options)
    assert stockade.load(tmp_path / "model").digest() == report.model.digest() != report.settings["weights_sha256"]
    assert [len(one["clients"]) for one in report.rounds] == [5] * 3


def test_baffle_votes_a_replacement_down_from_the_command_line(tmp_path):
    write_set(tmp_path / "data.npz", TRAIN[:1600])
    words = "federate --model linear --method fedavg --with baffle:history=8,validators=5,quorum=3 --clients 5"
    words += " --rounds 23 --rate 0.02 --attack model-replacement:trigger=none,source=1,epochs=6"
    assert main([*words.split(), "--data", str(tmp_path / "data.npz"), "--out", str(tmp_path / "out")]) == 0
    report = json.loads((tmp_path / "out/report.json").read_text())
    outcomes = [one["outcome"] for one in report["rounds"]]
    assert (outcomes[:9], outcomes[13]) == (["not validated"] * 9, "voted down")
    assert outcomes.count("accepted") >= 10
    assert report["rounds"][13]["accuracy"] == report["rounds"][12]["accuracy"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "krum:attackers=9"}, "needs 21 clients"),
        ({"method": "trimmed-mean", "clients": 4}, "needs 5 clients"),
        ({"method": "baffle"}, "--with baffle"),
        ({"method": "sybil-backdoor"}, "--attack sybil-backdoor"),
        ({"attack": "sybil-backdoor:trigger=none"}, "source="),
        ({"attack": "sybil-backdoor", "attackers": 20}, "write 0.2"),
        ({"clients": 100}, "at least 200 images"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(stockade.InputError, match=message):
        stockade.federate("mlp", SMALL, **options)
