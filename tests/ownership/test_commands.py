import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from guarding import DATA, victim
from owned import OTHER, OWN, marked, trained
from safetensors import safe_open
from safetensors.torch import save_file
from servers import serving
from torch import nn

import stockade
from stockade import InputError, Linf
from stockade.cli import main
from stockade.commands import marking
from stockade.files.keys import read_key, write_key
from stockade.files.remote import Remote
from stockade.ownership.evidence import keyed_binomial, matching
from stockade.ownership.roles import Made

FROZEN = Path(__file__).parent / "format_1"
QUICK = "auto-mark:triggers=24,steps=60"
SOME = OWN[:600]


def test_from_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", images=SOME.store[SOME.rows][:, 0].numpy(), labels=SOME.labels.numpy())
    assert main(["train", "--model", "mlp", "--data", "d.npz", "--epochs", "8", "--out", "bare"]) == 0
    marking = f"mark --model bare/model --data d.npz --method {QUICK} --owner Ann".split()
    assert main(marking) == 2
    assert main([*marking, "--out", "a"]) == 0
    assert "can only be fingerprinted" in capsys.readouterr().out
    for model, verdict in (("a/model", "copy"), ("bare/model", "independent")):
        options = "--key a/key.safetensors --commitment a/commitment.txt --out v --force"
        assert main(f"verify --model {model} {options} --references bare/model bare/model".split()) == 0
        found = json.loads(Path("v/report.json").read_text())
        assert (found["verdict"], found["owner"], len(found["references"])) == (verdict, "Ann", 2)
        assert "without your model and key" in found["null_hypothesis"]
    assert "before marking" in found["warnings"][0]
    assert (
        main(
            [
                "verify",
                "--model",
                "a/model",
                "--key",
                "a",
                "--data",
                "d.npz",
                "--after",
                "removal-prune",
                "--out",
                "v",
                "--force",
            ]
        )
        == 0
    )
    assert "50% pruned" in Path("v/report.html").read_text()
    assert main(f"verify --model a/model --key a --commitment {'0' * 64}".split()) == 2

    first = read_key("a")
    assert main([*marking, "--out", "a"]) == 2
    assert main([*marking, "--out", "a", "--force"]) == 0
    assert read_key("a/earlier-1-key.safetensors").key == first.key != read_key("a").key


def test_the_key_is_private_and_in_no_other_file(tmp_path):
    before, umask = trained().digest(), os.umask(0)
    try:
        report = stockade.mark(trained(), SOME.pixels(), method=QUICK, out=tmp_path)
    finally:
        os.umask(umask)
    assert (trained().digest(), report.measure) == (before, "agreement")
    assert stat.S_IMODE((tmp_path / "key.safetensors").stat().st_mode) == 0o600
    secret = report.key.key.secret
    for path in tmp_path.rglob("*.*"):
        shown = any(form in path.read_bytes() for form in (secret, secret.hex().encode(), repr(secret).encode()))
        assert shown == (path.name == "key.safetensors")
    assert "mark" not in (tmp_path / "model/stockade.json").read_text()
    report.save(tmp_path, force=True)
    assert not list(tmp_path.glob("earlier*"))
    with pytest.raises(InputError, match="never replaced"):
        write_key(report.key, tmp_path / "key.safetensors")


def test_the_seed_does_not_give_the_key(monkeypatch):
    monkeypatch.undo()
    first, second = (stockade.mark(trained(), SOME, method="auto-mark:steps=1", seed=1) for _ in range(2))
    assert first.key.key != second.key.key
    assert "not found to be a copy" in first.warnings[0]


@pytest.mark.parametrize("part", ["key", "mark.images", "record", "commitment", "format"])
def test_any_change_to_a_key_file_is_noticed(part, tmp_path):
    write_key(marked("deepsigns:steps=150", "mlp").key, tmp_path / "good")
    with safe_open(tmp_path / "good", "pt") as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if part in tensors:
        tensors[part].view(-1)[-1] ^= 1
    else:
        metadata[part] = metadata[part].replace("Ann", "Bob") if part == "record" else metadata[part][:-1] + "x"
    save_file(tensors, tmp_path / "bad", metadata)
    with pytest.raises(InputError, match="Upgrade" if part == "format" else "does not match its commitment"):
        read_key(tmp_path / "bad")


@pytest.mark.parametrize("name", ["auto-mark", "trigger-set", "uchida"])
def test_keys_of_format_1_still_verify(name):
    commitment = json.loads((FROZEN / "commitments.json").read_text())[name]
    found = stockade.verify(FROZEN / "model", key=FROZEN / f"{name}.safetensors", commitment=commitment)
    assert found.verdict == "copy"


class Bias:
    """A user's own mark."""

    def make(self, owner, key):
        model = owner.copy()
        bias = model.network[3].bias
        bias.data = (bias.abs() + 1e-6) * (2 * key.integers("signs", 2, 64) - 1)
        return Made(model=model)

    def verify(self, suspect, secret):
        return keyed_binomial(matching(suspect.model.network[3].bias > 0, secret.key.integers("signs", 2, 64)), 0.5)


def test_a_key_never_makes_code_run(tmp_path):
    report = stockade.mark(trained(), SOME, method=Bias(), out=tmp_path)
    with pytest.raises(InputError, match="never makes code run"):
        stockade.verify(report.model, key=tmp_path)
    assert stockade.verify(report.model, key=tmp_path, method=Bias()).verdict == "copy"


def test_a_served_copy_is_found(tmp_path):
    (tmp_path / "keys").write_text("ann 0123456789abcdef\n")
    report = marked()
    with serving(report.model, api_keys=tmp_path / "keys") as url:
        found = stockade.verify(url, OTHER[:50], key=report.key, api_key="0123456789abcdef")
        with pytest.raises(InputError, match="read from weights"):
            stockade.verify(url, key=marked("deepsigns:steps=150", "mlp").key)
        with pytest.raises(InputError, match="changes weights"):
            stockade.verify(url, key=report.key, after="removal-prune")
    assert (found.verdict, found.p_value, found.queries) == ("copy", report.p_value, report.key.method.triggers)
    assert found.accuracy > 0.6
    assert "0123456789abcdef" not in json.dumps(found.to_dict())


class Memory(nn.Module):
    """A copy by the nearest neighbour."""

    def __init__(self, pixels, answers):
        super().__init__()
        self.pixels, self.logits = pixels.flatten(1), answers.clamp_min(1e-9).log() + 1

    def forward(self, pixels):
        return self.logits[torch.cdist(pixels.flatten(1), self.pixels).argmin(1)]


def test_dawn_names_the_client_that_was_copied_from(tmp_path):
    (tmp_path / "keys").write_text("ann 0123456789abcdef\nbob fedcba9876543210\n")
    options = {"method": "dawn:rate=0.2", "test_data": OTHER[:500]}
    report, state = stockade.mark(trained(), SOME, out=tmp_path / "a", **options), tmp_path / "state"
    assert report.accuracy_after == pytest.approx(0.8 * report.accuracy_before, abs=0.06)
    with serving(report.model, api_keys=tmp_path / "keys", state=state) as url:
        Remote(url, "0123456789abcdef").probabilities(OTHER[:100].pixels())
        copy = Memory(queries := OTHER[100:200].pixels(), Remote(url, "fedcba9876543210").probabilities(queries))
    found = stockade.verify(copy, key=tmp_path / "a", state=state)
    assert (found.verdict, found.value, found.details["client"]) == ("copy", 1, "bob")
    assert found.p_value == pytest.approx(2 * 9.0 ** -found.details["trials"], rel=1e-6, abs=0)
    bare = stockade.verify(trained(), key=report.key, state=state)
    assert (bare.verdict, bare.value) == ("independent", 0)
    with pytest.raises(InputError, match="would not have marked"):
        stockade.verify(copy, key=stockade.mark(trained(), SOME, **options).key, state=state)
    with pytest.raises(InputError, match="--state"):
        stockade.verify(copy, key=report.key)


def test_a_folder_guarded_with_dawn_is_a_key(tmp_path):
    stockade.guard(FROZEN / "model", SOME, method="dawn:rate=0.3", audited=0, out=tmp_path)
    with serving(tmp_path / "model", state=tmp_path / "state") as url:
        copy = Memory(queries := OTHER[:100].pixels(), Remote(url).probabilities(queries))
    assert stockade.verify(copy, key=tmp_path / "model", state=tmp_path / "state").verdict == "copy"


def test_train_with_a_mark_survives_a_kill_and_keeps_its_key(tmp_path, monkeypatch):
    def train(**options):
        return stockade.train("mlp", SOME, addons=["cutout", QUICK], epochs=4, out=tmp_path, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(marking, "make_mark", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        train()
    first = train(resume=True)
    assert stockade.verify(tmp_path / "model", key=tmp_path, commitment=first.commitment).verdict == "copy"
    assert first.key.weights_sha256 == stockade.load(tmp_path / "model").digest()
    assert train(resume=True).commitment == first.commitment
    assert not list(tmp_path.glob("earlier*"))
    assert train(force=True).commitment != first.commitment
    assert read_key(tmp_path / "earlier-1-key.safetensors").key == first.key.key


def test_a_robust_model_is_marked_under_attack():
    threat = Linf(0.1)
    robust = stockade.train("mlp", OWN, threat, method="n-fgsm", epochs=4, test_data=OTHER[:4]).model
    report, careless = (
        stockade.mark(robust, OWN, one, method="auto-mark:triggers=24,steps=200") for one in (None, Linf(0))
    )
    assert report.settings["eps"] == 0.1
    models = robust, report.model, careless.model
    before, after, without = (stockade.attack(one, OTHER[:500], threat, method="pgd").robust_correct for one in models)
    assert before - after < (before - without) / 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stockade.mark(trained(), SOME, method="removal-prune"), "--after removal-prune"),
        (lambda: stockade.mark(trained(), SOME, method="output-watermark"), "in Python"),
        (lambda: stockade.mark(trained(), SOME, method="uchida:layer=x"), "Choose from: 1, 3, 5"),
        (lambda: stockade.mark(trained(), SOME, method="uchida:bits=500"), "room for 196"),
        (lambda: stockade.mark(trained(), SOME[:10]), "20 different images"),
        (lambda: stockade.mark(trained(), (SOME.pixels(), (SOME.labels + 1) % 10)), "order of the classes"),
        (lambda: stockade.mark(trained(), SOME, test_data=SOME), "--test-data too"),
        (lambda: stockade.verify(trained()), "Give --key"),
        (lambda: stockade.verify(trained(), key="absent"), "no key file"),
        (lambda: stockade.verify(trained(), key=__file__), "no readable key"),
        (lambda: stockade.verify(trained(), key=FROZEN / "model/model.safetensors"), "is no key file"),
        (lambda: stockade.verify(trained(), key=FROZEN / "model"), "without dawn"),
        (lambda: stockade.verify(trained(), key=marked().key, after="removal-distil"), "thief's images"),
        (lambda: stockade.verify(trained(), key=marked().key, state="x"), "is for dawn"),
        (lambda: stockade.verify(nn.Flatten(), key=marked().key), "196 classes"),
        (lambda: stockade.train("mlp", SOME, addons=["uchida", "ewe"]), "one mark"),
        (lambda: stockade.train("mlp", SOME, method="dp-sgd", addons=["uchida"]), "combined with a mark"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_save_that_fails_leaves_the_earlier_key_in_place(tmp_path, monkeypatch):
    first, second = (stockade.mark(victim(), DATA, method="auto-mark:steps=2") for _ in range(2))
    first.save(tmp_path)
    monkeypatch.setattr(second, "save_model", lambda model, path: Path("/dev/full").write_text("x"))
    with pytest.raises(stockade.InputError, match="could not be saved"):
        second.save(tmp_path, force=True)
    assert read_key(tmp_path).key == first.key.key
