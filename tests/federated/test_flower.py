import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
pytest.importorskip("flwr")

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flowers

from stockade.federated.flower import RobustStrategy, baffle_vote


@pytest.fixture(autouse=True)
def inside_a_run(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(f"flwr.supercore.task_identity.TaskIdentity.{name}", 1)


class Nearby:
    """Flower's grid, with the clients as functions."""

    def __init__(self, clients):
        self.clients = clients

    def get_node_ids(self):
        return list(self.clients)

    def send_and_receive(self, messages, timeout=None):
        return [reply for one in messages if (reply := self.clients[one.metadata.dst_node_id](one))]

    def push_messages(self, messages):
        for number, message in enumerate(messages):
            vars(message.metadata)["_message_id"] = str(number)
        self.replies = self.send_and_receive(messages)
        return [reply.metadata.reply_to_message_id for reply in self.replies]  # so that nobody waits for the silent

    def pull_messages(self, ids):
        return self.replies


def adding(change, profile=None):
    context = SimpleNamespace(state=RecordDict())

    def client(message):
        weights = message.content["arrays"].to_torch_state_dict()["w"]
        if "baffle" in message.content:
            return baffle_vote(message, context, profile(weights))
        weights = weights + change(message.content["config"]["server-round"])
        content = {"arrays": ArrayRecord({"w": weights}), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    return client


def run(strategy, clients, rounds=1):
    return strategy.start(Nearby(clients), ArrayRecord({"w": torch.zeros(6)}), rounds).arrays.to_torch_state_dict()["w"]


@pytest.mark.parametrize(
    ("method", "theirs", "options"),
    [
        ("fedavg", "FedAvg", {}),
        ("krum:attackers=2", "Krum", {"num_malicious_nodes": 2}),
        ("krum:attackers=2,multi=true", "MultiKrum", {"num_malicious_nodes": 2, "num_nodes_to_select": 8}),
        ("coordinate-median", "FedMedian", {}),
        ("trimmed-mean", "FedTrimmedAvg", {}),
    ],
)
def test_flowers_own_strategies_agree(method, theirs, options):
    changes = torch.randn(10, 6, generator=torch.Generator().manual_seed(0))
    clients = {at + 10: adding(lambda _, change=change: change) for at, change in enumerate(changes)}
    expected = run(getattr(flowers, theirs)(fraction_evaluate=0, **options), clients)
    clients[99] = lambda message: Message(RecordDict({"other": ConfigRecord({"a": 1})}), reply_to=message)
    clients[98] = lambda message: None
    strategy = RobustStrategy(method)
    assert torch.allclose(run(strategy, clients), expected, atol=1e-6)
    assert strategy.server.rounds[0]["dropped"] == {98: "no reply", 99: "wrong names"}


def test_validators_vote_over_messages():
    changes = 0.01 * torch.randn(12, 6, generator=torch.Generator().manual_seed(0))
    changes[10] += 5
    strategy = RobustStrategy("fedavg", gate="baffle:history=8,validators=2,quorum=2,margin=3", fraction_evaluate=0)
    weights = run(strategy, {node: adding(changes.__getitem__, lambda own: own) for node in (5, 6, 7)}, 11)
    assert [one["outcome"] for one in strategy.server.rounds[8:]] == ["not validated", "voted down", "accepted"]
    assert weights.abs().max() < 1


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
def test_a_real_server_outlasts_a_broken_client(tmp_path):
    port, result, log = free_port(), tmp_path / "result.json", tmp_path / "log.txt"
    environment = os.environ | {"FLWR_HOME": str(tmp_path), "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1"}
    environment |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    (tmp_path / "config.toml").write_text(f'[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
    app = shutil.copytree(Path(__file__).with_name("flower_app"), tmp_path / "trial")

    def wait_for(condition):
        deadline = time.monotonic() + 240
        while not condition():
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)

    def listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with ExitStack() as stack:
        shared = {"env": environment, "stdout": stack.enter_context(log.open("w")), "stderr": subprocess.STDOUT}

        def start(*words):
            command = [*words, "--insecure", "--host", "127.0.0.1"]
            process = stack.enter_context(subprocess.Popen(command, start_new_session=True, **shared))
            stack.callback(os.killpg, process.pid, signal.SIGKILL)

        start("flower-superlink", "--port", str(port))
        wait_for(listening)
        for number in (0, 1, 3):
            place = "--superlink", f"127.0.0.1:{port}", "--port", str(free_port())
            start("flower-supernode", *place, "--node-config", f"number={number}")
        sent = subprocess.run(["flwr", "run", app, "here", "--run-config", f"result='{result}'"], check=False, **shared)
        assert sent.returncode == 0, log.read_text()
        wait_for(lambda: result.exists() and result.stat().st_size)

    outcome = json.loads(result.read_text())
    assert outcome["w"] == [6, 6]
    faults = [fault for one in outcome["rounds"] for fault in one["dropped"].values()]
    assert faults == ["NaN or infinite values", "wrong shapes or types", "no reply"]
