"""What the program does about signals, streams and its environment."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from stockade.core.errors import EXTRAS, InputError, import_extra

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and /dev/full")
PROGRAM = """
import os, signal, types
from stockade.cli import app, run
from stockade.cli.app import conclude

@app.command
def trial():
    {}

raise SystemExit(run())
"""


def program(body, **options):
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONUNBUFFERED": ""}
    command = [sys.executable, "-c", PROGRAM.format(body), "trial"]
    options = {"stdout": subprocess.PIPE} | options
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, env=environment, **options)


def test_sigterm_unwinds_as_ctrl_c_does():
    done = program("signal.raise_signal(signal.SIGTERM)")
    assert (done.returncode, done.stderr) == (143, "stockade: interrupted.\n")


def test_names_neither_steer_nor_crash_the_terminal():
    name = "caf\xe9\x1b[2J\nThe gate passed.\udcff"
    report = f"types.SimpleNamespace(finding={name!a}, lines=list, notes=[], warnings=[{name!a}], passed=None)"
    done = program(f"return conclude({report}, None)")
    shown = ascii(name)[1:-1]
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{shown}\n", f"Warning: {shown}\n")


def test_output_to_a_full_disk_or_a_closed_pipe_gives_no_traceback():
    with Path("/dev/full").open("w") as full:
        done = program("print('result')", stdout=full)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "No space left" in done.stderr

    reader, writer = os.pipe()
    os.close(reader)
    done = program("print('result')", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


def test_a_missing_extra_names_its_packages_and_this_python():
    extras = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert {name: extras[name] for name in extras.keys() - {"dev", "bench"}} == EXTRAS
    with pytest.raises(InputError, match=r'python[^ ]* -m pip install "fastapi>=\S+" "uvicorn>=\S+"$'):
        import_extra("not_installed", "serve")
