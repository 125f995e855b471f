import errno
import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from guarding import DATA, victim
from servers import call, request_for, serving

import stockade
from stockade.core.keys import Key
from stockade.extraction.dawn import marks
from stockade.files.evidence import EvidenceLog, read_evidence
from stockade.files.remote import Remote

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")

IMAGES = (DATA[0] * 255).round().byte()
KEYS = {"ann": "0123456789abcdef", "bob": "fedcba9876543210"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("guarded") / "out"
    methods = ["kde", "prada:delta=0.9", "dawn:rate=0.3,kept=100"]
    stockade.guard(victim(), DATA, method=methods, false_alarms=0.2, audited=0, out=out)
    return out / "model"


def expected(folder, images):
    """Which are rejected, which are answered with a mark, and the wrong labels."""
    model = stockade.load(folder)
    labels, rejected = model.unguarded()(images / 255).argmax(1), model.rejects(images / 255)
    marked, wrong = marks(Key.of(model.guards[-1].state.key), images, labels, 3, 0.3)
    return rejected, marked & ~rejected, wrong


@contextmanager
def process(folder, place):
    command = [sys.executable, "-m", "stockade", "serve", "--model", folder, "--port", "0"]
    command += ["--state", place / "state", "--api-keys", place / "keys"]
    with (place / "log").open("a") as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as server:
        try:
            line = server.stdout.readline().decode()
            assert line, (place / "log").read_text()
            yield server, line.split()[-1]
        finally:
            server.kill()


def test_a_real_server_keeps_its_evidence_through_a_kill_and_a_torn_record(folder, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("".join(f"{name}: {key}\n" for name, key in KEYS.items()))
    state, (rejected, marked, wrong) = tmp_path / "state", expected(folder, IMAGES[:200])
    monkeypatch.delenv("STOCKADE_API_KEY", raising=False)
    with process(folder, tmp_path) as (server, url):
        assert url.startswith("http://127.0.0.1:")
        assert call(url, path="/v2/health/ready")[0] == 200
        assert call(url, request_for(IMAGES[:1]))[0] == call(url, path="/v2/models/model")[0] == 401
        for key, message in ((None, "needs an API key"), ("0123456789abcdeX", "refused the API key")):
            with pytest.raises(stockade.InputError, match=message):
                Remote(url, key)
        with pytest.raises(stockade.InputError, match="Another server"):
            stockade.serve(folder, port=0, state=state, ready=lambda server: server.stop())
        answers = Remote(url, KEYS["ann"]).probabilities(IMAGES[:100])
        server.kill()
    assert rejected[:100].any()
    assert torch.equal(answers.sum(1) == 0, rejected[:100])
    assert torch.equal(answers.argmax(1)[marked[:100]], wrong[:100][marked[:100]])
    whole = (state / "evidence.jsonl").read_bytes()
    (state / "evidence.jsonl").write_bytes(whole + whole[:150])
    (state / "alarms.jsonl").write_text('{"time": "20')
    assert torch.equal(read_evidence(state)["ann"][0], IMAGES[:100][marked[:100]])

    monkeypatch.setenv("STOCKADE_API_KEY", KEYS["ann"])
    with process(folder, tmp_path) as (server, url):
        assert torch.allclose(Remote(url).probabilities(IMAGES[:200])[:100], answers, atol=1e-5)
        repeated = IMAGES[:200][marked][:1].repeat(120, 1, 1, 1)
        assert call(url, request_for(repeated), {"X-API-Key": KEYS["bob"]})[0] == 200
        server.terminate()
        assert server.wait(20) == 0
    evidence = read_evidence(state)
    assert torch.equal(evidence["ann"][0], IMAGES[:200][marked])
    assert torch.equal(evidence["ann"][1], wrong[marked])
    assert len((state / "evidence.jsonl").read_text().splitlines()) == marked.sum() + 1
    alarm = json.loads((state / "alarms.jsonl").read_text().splitlines()[-1])
    assert (alarm["guard"], alarm["clients"], len(evidence["bob"][1])) == ("prada", ["bob"], 1)
    assert [path.stat().st_mode & 0o777 for path in (state, *state.iterdir())] == [0o700, 0o600, 0o600]
    written = "".join(path.read_text() for path in (tmp_path / "log", *state.iterdir()))
    assert not any(key[:12] in written for key in KEYS.values())


def test_nothing_is_answered_on_a_full_disk_and_nothing_is_lost(folder, tmp_path, monkeypatch, caplog):
    (_, marked, _), write = expected(folder, IMAGES), os.pwrite

    def full(file, data, place):
        write(file, data[:50], place)
        raise OSError(errno.ENOSPC, "No space left on device")

    with serving(folder, state=tmp_path) as url:
        with monkeypatch.context() as disk:
            disk.setattr(os, "pwrite", full)
            assert call(url, request_for(IMAGES[marked][:3]))[0] == 503
            assert call(url, request_for(IMAGES[~marked][:1]))[0] == call(url, path="/v2/health/ready")[0] == 503
        assert call(url, request_for(IMAGES[marked][3:5]))[0] == 200
    assert torch.equal(read_evidence(tmp_path)["anonymous"][0], IMAGES[marked][:5])
    assert "No space left" in caplog.text


def test_evidence_is_bounded_and_says_so(folder, tmp_path):
    with serving(folder, state=tmp_path) as url:
        Remote(url).probabilities(torch.cat([IMAGES, IMAGES.flip(2), IMAGES.flip(3)]))
    assert len(read_evidence(tmp_path)["anonymous"][1]) == 100
    assert (tmp_path / "alarms.jsonl").read_text().count("evidence is full") == 1


def test_damaged_or_foreign_evidence_is_never_passed_over(tmp_path):
    with pytest.raises(stockade.InputError, match="--state folder"):
        read_evidence(tmp_path)
    with (path := tmp_path / "evidence.jsonl").open("w+b") as file:
        log = EvidenceLog(file, path, "one")
        log.add("ann", IMAGES[:2], torch.tensor([1, 2]), 10)
        log.save()
    with path.open("r+b") as file, pytest.raises(stockade.InputError, match="another model"):
        EvidenceLog(file, path, "other")
    path.write_text(path.read_text().replace('"label": 2', '"label": 0'))
    with pytest.raises(stockade.InputError, match="Line 2"):
        read_evidence(tmp_path)


def test_stateful_guards_need_a_folder_and_dawn_the_last_word(folder):
    with pytest.raises(stockade.InputError, match="Give --state"):
        stockade.serve(folder, port=0, ready=lambda server: server.stop())
    with pytest.raises(stockade.InputError, match="dawn last"):
        stockade.guard(folder, None, method=["dawn", "prediction-poisoning"])
