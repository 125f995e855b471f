import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from toys import exactly_robust, linear_task

import stockade
from stockade.cli import main

ROOT = Path(__file__).parents[2]
NETS = """
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(90, 10))

class Crashes(nn.Sequential):
    def __init__(self):
        super().__init__(*build())

    def forward(self, x):
        assert len(x) < 50
        return super().forward(x)

class Invert:
    def __init__(self, share: float = 0):
        self.share = share

    def perturb(self, model, problem):
        return problem.project(problem.clean.lerp(1 - problem.clean, self.share))
"""
INPUTS = "--model nets.py:build --weights w.pt --data test.npz"


@pytest.fixture
def exact(tmp_path, monkeypatch):
    """Lays out a user's files in the working directory, and gives their exact robust count at 5/255."""
    monkeypatch.chdir(tmp_path)
    model, pixels, labels = linear_task()
    Path("nets.py").write_text(NETS)
    torch.save({"state_dict": {f"module.{name}": value for name, value in model.state_dict().items()}}, "w.pt")
    images = (pixels * 255).round().byte().permute(0, 2, 3, 1).numpy()
    np.savez("test.npz", images=images, labels=labels.numpy())
    for number, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{label}/é {number}.PNG")
    return exactly_robust(model, pixels, labels, stockade.Linf(5 / 255))


def run(line):
    return main(shlex.split(line))


def saved(folder="out"):
    return json.loads(Path(folder, "report.json").read_text())


@pytest.mark.parametrize("data", ["test.npz", "photos"])
def test_audit(exact, capsys, data):
    assert run(f"audit --model nets.py:build --weights w.pt --data {data} --eps 2/255,5/255 --out out") == 0
    assert (saved()["robust_correct"], len(saved()["curve"])) == (exact, 2)
    printed = capsys.readouterr()
    assert saved()["finding"] in printed.out
    assert printed.err == ""  # no progress bar, since this is not a terminal


def test_the_gate_is_exact(exact):
    assert run(f"audit {INPUTS} --eps 5/255 --min-robust {exact / 96!r}") == 0
    assert run(f"audit {INPUTS} --eps 5/255 --min-robust {(exact + 0.5) / 96} --out out") == 1
    assert saved()["passed"] is False


def test_attack_with_options_addons_and_a_users_own_class(exact):
    assert run(f"attack {INPUTS} --eps 0.2 --method pgd:steps=5 --with bpda --with eot:draws=2 --target 3 --out a") == 0
    assert saved("a")["settings"]["addons"] == ["bpda:through=auto", "eot:draws=2"]
    assert run(f"attack {INPUTS} --method deepfool --first 5 --out b") == 0
    assert (saved("b")["norm"], saved("b")["images"], saved("b")["robust_correct"]) == ("l2", 5, 0)
    assert run(f"attack {INPUTS} --eps 0.9 --method nets.py:Invert:share=1 --out c") == 0
    assert saved("c")["robust_correct"] == 0


def test_a_model_trained_from_a_users_file_opens_with_that_file(exact):
    assert run(f"train {INPUTS} --eps 1/255 --epochs 1 --rate 0.001 --no-augment --out out") == 0
    assert run("audit --model nets.py:build --weights out/model --data test.npz --eps 0 --out again") == 0
    assert saved("again")["clean_correct"] > 90


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"audit {INPUTS} --eps 8", "write 8/255"),
        (f"audit {INPUTS} --eps 0,5 --norm l2", "decimal comma"),
        (f"audit {INPUTS} --eps -0.1", "0 or more"),
        (f"audit {INPUTS} --eps 0.1 --norm l3", "Choose from"),
        (f"audit {INPUTS} --eps 0.1 --size big", "224"),
        (f"audit {INPUTS} --eps 0.1 --size 9", "failed on images of 3 x 9 x 9"),
        (f"audit {INPUTS} --eps 0.1 --mean 0.5,0.5", "mean has 2 values"),
        (f"audit {INPUTS} --eps 0.1 --out w.pt/out", "is a file"),
        (f"audit {INPUTS} --eps 0.1 --sed 1", "--sed"),
        (f"audit {INPUTS} --eps 0.1 --seed x", "--seed"),
        (f"audit {INPUTS}", "--eps"),
        ("audit --model nets.py:built --data test.npz --eps 0.1", "It defines: build"),
        ("audit --model nets.py:build --weights nets.py --data test.npz --eps 0.1", "nets.py"),
        ("audit --model nets.py:build --data photos/1 --eps 0.1", "no labels"),
        (f"attack {INPUTS} --eps 0.1,0.2", "Only audit"),
        (f"train {INPUTS}", "--out"),
        (f"train {INPUTS} --method fast-at --out out", "--eps"),
        ("methods --role hero", "Choose from"),
        ("adit", "audit"),
    ],
)
def test_bad_input_gets_status_2_and_a_line(exact, capsys, line, message):
    assert run(line) == 2
    error = capsys.readouterr().err
    assert message in error
    assert len(error.splitlines()) <= 2
    assert not Path("out").exists()


def test_an_earlier_result_is_refused_before_anything_is_read(exact, capsys):
    assert run(f"audit {INPUTS} --eps 0 --out out") == 0
    assert run("audit --model absent.py:x --data absent --eps 0 --out out") == 2
    assert "--force" in capsys.readouterr().err


def test_a_crash_gets_status_3_and_no_result(exact):
    assert run("audit --model nets.py:Crashes --weights w.pt --data test.npz --eps 0.1 --out out") == 3
    assert not Path("out").exists()


def test_methods(capsys):
    assert run("methods --json") == 0
    roles = {entry["id"]: entry["role"] for entry in json.loads(capsys.readouterr().out)}
    assert (roles["carlini-wagner"], roles["fast-at"]) == ("attack", "objective")
    assert run("methods") == 0
    assert "steps=100" in capsys.readouterr().out


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_help_imports_nothing_heavy():
    code = """
import sys
from stockade.cli import app, main
for command in app:
    main([command, "--help"])
print(sys.modules.keys() & {"torch", "numpy", "scipy", "PIL", "jinja2", "matplotlib", "filelock"})
"""
    output = python(code)
    assert "--min-robust" in output
    assert output.endswith("set()\n")


def test_an_audit_needs_no_network_and_no_extra(exact):
    code = f"""
import socket, sys
socket.socket.connect = None
sys.modules.update(timm=None, transformers=None, pyarrow=None, scipy=None, opacus=None, flwr=None, fastapi=None)
from stockade.cli import main
assert main(["methods"]) == 0
print(main("audit {INPUTS} --eps 5/255 --out out".split()))
print(main("audit --model timm/resnet18 --data test.npz --eps 0.1".split()))
"""
    assert python(code).split()[-2:] == ["0", "2"]
    assert saved()["robust_correct"] == exact


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(exact):
    reader, terminal = os.openpty()
    command = [sys.executable, "-m", "stockade", *f"audit {INPUTS} --eps 5/255".split()]
    subprocess.run(command, stderr=terminal, stdout=subprocess.DEVNULL, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"Attacking" in os.read(reader, 4096)


def test_dependencies_have_lower_bounds_only_and_torch_is_used_in_public():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert all(re.fullmatch(r"[\w-]+>=[\d.]+", requirement) for requirement in project["dependencies"])
    private = re.compile(r"(?<![\"\w])torch(\.\w+)*\._[a-zA-Z]")
    assert not [file.name for file in (ROOT / "src").rglob("*.py") if private.search(file.read_text())]
