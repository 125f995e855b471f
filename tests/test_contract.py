"""Every id of the catalogue runs through its command: in a test of `ELSEWHERE`, or else by its role's line here."""

import json
import runpy
import shlex
from pathlib import Path

import pytest
from guarding import DATA, victim

import stockade
from stockade.cli import main
from stockade.core import catalogue
from stockade.core.catalogue import GIVEN_AS
from stockade.core.images import Images
from stockade.files.folder import save_model
from stockade.reports.examples import write_set

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")

# Each calls a public command for every method that it is parametrised over.
ELSEWHERE = {
    "backdoors/test_repairs.py": ["test_every_repair_gives_weights_for_the_users_own_class_and_leaves_the_original"],
    "backdoors/test_scanners.py": ["test_every_scanner_reports_on_a_transformer"],
    "backdoors/test_screen.py": ["test_every_screener_ranks_the_poisons_first"],
    "commands/test_attack.py": ["test_every_attack_breaks_images_within_its_budget"],
    "extraction/test_defences.py": ["test_every_defence_gives_steady_probabilities_and_opens_again"],
    "federated/test_federate.py": ["test_every_aggregator_runs_and_saves_its_model"],
    "guards/test_guard.py": ["test_every_guard_fits_is_broken_by_the_audit_and_opens_again"],
    "privacy/test_convex.py": ["test_each_learns_real_images_from_rows_in_the_unit_ball"],
    "training/test_distillation.py": ["test_every_method_learns_from_a_teacher"],
    "training/test_doubtful_data.py": ["test_a_killed_run_resumes_to_the_same_result"],
    "training/test_train.py": [
        "test_every_objective_learns_in_each_of_its_norms",
        "test_every_addon_composes_with_trades",
    ],
}
BY_ITS_OWN_API = {
    "output-watermark": ("ownership/test_watermarks.py", "test_the_output_watermark_runs_and_refuses_classifiers")
}

INPUTS = "--model model --data data.npz"
ENCODER = f"{INPUTS} --encoder"
TRAIN = "train --model small-cnn-4 --data data.npz --epochs 1"
FEDERATE = "federate --model linear --data data.npz --clients 5 --rounds 2"
GUARD = f"guard {INPUTS} --audited 0 --method {{}}"
# By role, or by id where the role's line does not fit.
LINES = {
    "audit": f"audit {INPUTS} --eps 0.3 --first 2 --method {{}}",
    "attack-addon": f"attack {INPUTS} --eps 0.3 --first 2 --method fgsm --with {{}}",
    "report-addon": f"audit {INPUTS} --eps 0.3 --first 2 --with {{}}",
    "training-addon": f"{TRAIN} --with {{}}",
    "class-mask": "train --teacher model --data data.npz --epochs 1 --with {}",
    "model-edit": f"{TRAIN} --with {{}}",
    "private-objective": f"{TRAIN} --method {{}}",
    "purifier": GUARD,
    "detector": GUARD,
    "monitor": GUARD,
    "backdoor": f"plant {INPUTS} --epochs 1 --method {{}}",
    "poison": f"plant {INPUTS} --method {{}}",
    "label-flip": "plant --data data.npz --method {}",
    "encoder-edit": f"scan {ENCODER} --method encoder-scan:rounds=2",
    "encoder-objective": f"train {INPUTS} --epochs 1 --method {{}}",
    "encoder-scanner": f"scan {INPUTS} --method {{}}",
    "encoder-repair": f"repair {INPUTS} --no-rescan --method {{}}",
    "encoder-backdoor": f"plant {INPUTS} --references other.npz --epochs 1 --method {{}}",
    "leak-test": "leak --model mlp/model --data data.npz --test-data other.npz --method {}",
    "round-gate": f"{FEDERATE} --with {{}}",
    "client-attack": f"{FEDERATE} --attack {{}}",
    "extraction": f"steal {INPUTS} --queries 40 --substitute linear --method {{}}",
    "watermark": f"mark {INPUTS} --method {{}}",
    "fingerprint": f"mark {INPUTS} --method {{}}",
    "removal": "verify --model marked/model --key marked/key.safetensors --data other.npz --after {}",
}
QUICK = {
    "dp-sgd": "epsilon=40",
    "class-mask": "epochs=1",
    "patch-guard": "patch=1,band=2",
    "cognitive-distillation": "steps=2",
    "prada": "streams=19,length=150",
    "feature-collision": "steps=2",
    "gradient-matching": "steps=2",
    "encoder-scan": "rounds=2",
    "decree": "rounds=2,images=8",
    "encoder-repair": "steps=2",
    "encoder-distillation": "teacher_epochs=1,student_epochs=1,epochs=1",
    "lira": "shadows=4",
    "canary-audit": "canaries=20,guesses=5",
    "baffle": "validators=3,quorum=2",
    "conferrable": "points=60,models=1,epochs=1,steps=20,rate=0.05,eps=0.4,threshold=0",
    "deep-judge": "seeds=20,neurons=4,steps=2",
    "ipguard": "points=10,steps=30,rate=0.05,margin=0.1",
    "ewe": "steps=4,triggers=10,rounds=1",
    "frontier-stitching": "steps=2,triggers=10,eps=0.12",
    "deepsigns": "steps=2,images=20",
    "removal-fine-tune": "epochs=1,mode=ftal,rate=0.001",
    **dict.fromkeys(["auto-mark", "uchida", "trigger-set"], "steps=2"),
    **dict.fromkeys(["auto-steal", "transfer-extraction", "removal-distil"], "epochs=1"),
}


def marks_of(file, *tests):
    """Those of tests that run by default."""
    module = runpy.run_path(str(Path(__file__).parent / file))
    marks = [mark for test in tests for mark in getattr(module[test], "pytestmark", ())]
    assert "slow" not in [mark.name for mark in marks], file
    return marks


def covered_elsewhere():
    for file, tests in ELSEWHERE.items():
        for case in (case for mark in marks_of(file, *tests) if mark.name == "parametrize" for case in mark.args[1]):
            if not getattr(case, "marks", ()):
                yield str(case[0] if isinstance(case, tuple) else case).partition(":")[0]
    for name, place in BY_ITS_OWN_API.items():
        marks_of(*place)
        yield name


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("contract")
    save_model(victim(), folder / "model")
    write_set(folder / "data.npz", Images.of(*DATA)[:360])
    write_set(folder / "other.npz", Images.of(*DATA)[360:])
    stockade.train("mlp", folder / "data.npz", epochs=1, out=folder / "mlp")
    stockade.mark(victim(), DATA, method="auto-mark:steps=2", out=folder / "marked")
    return folder


@pytest.mark.parametrize("name", sorted(set(catalogue.ids()) - set(covered_elsewhere())))
def test_every_other_method_runs_from_the_command_line(name, files, tmp_path, monkeypatch, capsys):
    role = catalogue.CATALOGUE[name][0]
    line = LINES.get(name) or LINES.get(role)
    assert line, f"{name} has no contract test. Give the role {role} a line in LINES."
    monkeypatch.chdir(files)
    monkeypatch.setitem(catalogue.method_class("encoder-scan").__init__.__kwdefaults__, "rounds", 2)  # repairs scan
    words = shlex.split(line.format(f"{name}:{QUICK.get(name, '')}"))
    assert main([*words, "--out", str(tmp_path / "out")]) == 0, capsys.readouterr().err
    assert json.loads((tmp_path / "out" / "report.json").read_text())["finding"]
    assert (tmp_path / "out" / "report.html").is_file()
    if words[0] == "mark":
        folder = tmp_path / "out"
        assert main(["verify", "--model", f"{folder}/model", "--key", f"{folder}/key.safetensors"]) == 0


def test_every_role_says_which_command_takes_it():
    assert set(GIVEN_AS) == {role for role, _ in catalogue.CATALOGUE.values()}
    assert set(LINES) | set(QUICK) <= {*GIVEN_AS, *catalogue.CATALOGUE}
