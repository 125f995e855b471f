"""`guard` as users call it, and the audit of what it makes."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from guarding import DATA, context_of, victim
from lessons import shaded_images
from torch import nn
from toys import Calls, exactly_robust, linear_task

import stockade
from stockade import L2, InputError, Linf
from stockade.cli import main
from stockade.core import catalogue
from stockade.core.guarded import Guarded, State
from stockade.core.noise import Noise
from stockade.core.problem import Problem
from stockade.guards.gans import DefenseGan

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")
THREAT, PIXELS = Linf(0.2), DATA[0][:16]
FLAT = DATA[0].mean((2, 3), keepdim=True).expand(-1, -1, 8, 8), DATA[1]
# Those against triggers and patches have their own files.
AGAINST_NOISE = [
    one for one in catalogue.ids("detector or purifier") if not hasattr(catalogue.method_class(one), "finds")
]
QUICK = {
    "defense-gan": "epochs=1,steps=2,restarts=2",
    "randomized-smoothing": "votes=15,sigma=0.05",
    "tv-minimisation": "steps=10",
    "non-local-means": "search=3",
    "log-odds": "draws=4",
    "two-criteria": "cap=4",
    "multi-lid": "trees=10",
    "pixel-defend": "epochs=1",
    "crop-rescale": "crops=2",
    "style-inconsistency": "draws=2,epochs=3",
    **dict.fromkeys(("hgd", "comdefend", "magnet-reformer", "magnet", "ape-gan", "cascade"), "epochs=6"),
    "bit-depth": "bits=2",
}
MINE = """
import numpy as np
import torch

class Posterise:
    def __init__(self, levels: int = 4):
        self.levels = levels

    def purify(self, pixels, context):
        return torch.from_numpy(np.round(pixels.cpu().numpy() * self.levels) / self.levels)
"""


def guard(method, model=None, threat=THREAT, data=DATA, **options):
    return stockade.guard(model or victim(), data, threat, method=method, **{"audited": 0} | options)


@pytest.mark.parametrize("name", AGAINST_NOISE)
def test_every_guard_fits_is_broken_by_the_audit_and_opens_again(name, tmp_path, same_draws):
    before = victim().digest()
    report = guard(f"{name}:{QUICK.get(name, '')}", audited=6 * (name != "defense-gan"), threat=Linf(0.3), out=tmp_path)
    assert victim().digest() == report.model.unguarded().digest() == before
    if report.audit:  # so short a run teaches a GAN too little; the next two tests cover it
        assert report.clean_correct > 0.8 * report.images
        assert report.false_alarm_rate < 0.17
        assert report.audit.robust_correct == 0
    opened = stockade.load(tmp_path / "model")
    assert opened.digest() == report.model.digest()
    with torch.inference_mode():
        ours, theirs = (same_draws(lambda model=model: model.answer(PIXELS)) for model in (report.model, opened))
        assert all(map(torch.equal, ours, theirs, strict=True))
        assert opened(PIXELS[:1]).shape == (1, 3)
    if report.audit and report.audit.mean_clean_accuracy is None:  # an image's answer does not depend on its batch
        assert torch.allclose(opened(PIXELS[:3]), ours[0][:3], atol=1e-3)


@pytest.mark.slow
def test_a_wasserstein_gan_learns_the_datas_colour():
    colour = torch.tensor([0.8, 0.3, 0.6])
    data = DATA[0] / 20 + colour.view(3, 1, 1), DATA[1]
    generator = guard("defense-gan:epochs=15,steps=1,restarts=1", data=data).model.guards[0].state.net
    assert torch.allclose(generator(torch.ones(1, 128) / 11).mean((0, 2, 3)), colour, atol=0.15)


def test_defense_gan_is_broken_from_among_its_own_images():
    class Flat(DefenseGan):
        def fit(self, lesson):
            return State(net=Calls(None, lambda _, latents: latents[:, :3, None, None].sigmoid().expand(-1, -1, 8, 8)))

    audit = guard(Flat(steps=20, restarts=1), threat=Linf(0.3), audited=12).audit
    assert (audit.clean_correct, audit.robust_correct) == (12, 0)
    problem, method = Problem.of(PIXELS, DATA[1][:16], Linf(0.3)), Flat(steps=20)
    points = method.propose(problem, context_of(victim(), method.fit(None)))
    assert problem.solved(victim()(points.mean((2, 3), keepdim=True).expand_as(points))).float().mean() > 0.8


@pytest.mark.parametrize("name", ["binary-detector", "cascade", "extra-class", "lid", "multi-lid", "mahalanobis"])
def test_a_detector_that_learns_from_attacks_catches_them(name):
    calm = DATA[0].lerp(DATA[0].mean((2, 3), keepdim=True), 0.8), DATA[1]  # or its own noise would hide the attack's
    model = guard(f"{name}:{QUICK.get(name, '')}", data=calm).model
    attacked = stockade.attack(victim(), calm, THREAT, method="pgd:stop_early=false", first=100).adversarial_images
    assert model.rejects(attacked).float().mean() > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hgd:guide=pixels,", "ape-gan:", "magnet-reformer:noise=0.1,", "comdefend:"])
def test_a_learned_purifier_brings_attacked_images_nearer_to_the_clean_ones(name):
    model = guard(f"{name}epochs=12", data=FLAT).model
    found = stockade.attack(victim(), FLAT, THREAT, method="fgsm", first=60)
    attacked, clean = found.adversarial_images, FLAT[0][found.adversarial_indices]
    if name.startswith(("magnet", "comdefend")):  # these learn from clean images, and can take away only noise
        attacked = clean + 0.2 * Noise.seeded(0, torch.arange(len(clean))).signs(3, 8, 8)
    assert (model.pipeline.purified(attacked) - clean).square().mean() < (attacked - clean).square().mean() / 2


def test_guards_stack_from_the_input_and_the_page_has_all_three_figures():
    report = guard(["bit-depth:bits=3", "mahalanobis", "median-smoothing"], audited=40, false_alarms=0.2)
    squeezed = (PIXELS * 7).round() / 7
    assert torch.equal(report.model.pipeline.columns(PIXELS), report.model.pipeline.columns(squeezed))
    assert not torch.equal(report.model(squeezed), victim()(squeezed))
    assert report.false_alarm_rate == pytest.approx(0.2, abs=0.12)
    audit, page = report.audit, report.to_html()
    assert audit.clean_correct >= audit.guards["ignoring_correct"] > audit.robust_correct + 10
    fitted = {row["attack"]: row["fitted_on"] for row in audit.guards["detectors"][0]["attacks"]}
    assert fitted == {"fgsm": True, "pgd": True, "deepfool": False, "carlini-wagner": False, "adaptive": False}
    assert all(words in page for words in ("ignores the guards", "knows them", "What mahalanobis catches", " ms"))
    assert not report.model.rejects(audit.adversarial_images).any()


def test_the_audit_neither_flatters_nor_wrongs_a_guard_that_does_nothing():
    @dataclass
    class Nothing:
        def purify(self, pixels, context):
            return pixels.detach() + 0

    model, *data = linear_task()
    report = stockade.audit(guard(Nothing(), model, data=data).model, data, Linf(0.02))
    assert 0 < report.robust_correct == exactly_robust(model, *data, Linf(0.02))


class Watchful(nn.Module):
    """A user's own guarded model, which tells only yes or no."""

    def __init__(self, refuses):
        super().__init__()
        self.inner, self.refuses = victim(), refuses

    def forward(self, pixels):
        return self.inner(pixels)

    def rejects(self, pixels):
        return self.refuses(self.inner(pixels), pixels)


def test_a_rejected_image_is_neither_right_nor_broken():
    def strangers(logits, pixels):
        return torch.cdist(pixels.flatten(1), PIXELS[:10].flatten(1).to(pixels)).amin(1) > 0.05

    report = stockade.audit(Watchful(strangers), (PIXELS, DATA[1][:16]), THREAT, method="adaptive:queries=20")
    assert (report.clean_correct, report.robust_correct) == (10, 10)


def test_a_users_own_rejects_is_evaded_in_a_narrow_band():
    def outside_the_band(logits, pixels):
        confidence = logits.softmax(1).amax(1)
        return (logits.argmax(1) != 0) & ((confidence < 0.6) | (confidence > 0.9))

    data = DATA[0][::3][:20], DATA[1][::3][:20]
    report = stockade.audit(Watchful(outside_the_band), data, Linf(0.3))
    assert (report.guards["ignoring_correct"], report.robust_correct) == (20, 0)
    standard = stockade.attack(Watchful(outside_the_band), data, Linf(0.3), method="pgd")
    assert "ignores the model's detectors" in standard.warnings[-1]


def test_the_score_behind_a_users_rejects_is_followed_and_a_hidden_one_passes_no_gate():
    detector = guard("mahalanobis").model

    def compared(logits, pixels):
        return detector.to(pixels.device).pipeline.columns(pixels)[:, 3] + 5 > 5

    def hidden(logits, pixels):
        return torch.tensor([bool(one.argmax() != 0) for one in logits])

    data, options = (DATA[0][::3][:8], DATA[1][::3][:8]), {"min_robust": 0.1, "method": "adaptive:queries=20"}
    followed = stockade.audit(nn.DataParallel(Watchful(compared)), data, Linf(0.3), **options)
    assert (followed.guards["ignoring_correct"] > 4, followed.robust_correct) == (True, 0)
    blind = stockade.audit(Watchful(hidden), data, Linf(0.3), **options)
    assert (blind.robust_correct, blind.passed) == (8, False)
    assert "no gradient" in blind.warnings[0]
    shaky = Watchful(lambda logits, _: torch.rand(len(logits)) < 1e-9)
    assert stockade.audit(shaky, data, Linf(0)).mean_clean_accuracy == 1


def test_a_model_that_hides_its_own_gradients_is_repaired_behind_its_guards():
    rounding = Calls(victim(), lambda net, pixels: net((pixels * 255).round() / 255))
    report = guard("random-resize-pad", rounding, Linf(0.3), audited=20).audit
    assert (report.robust_correct, report.warnings) == (0, [])


def test_guards_behind_smoothing_count_in_every_answer():
    flip = type("Flip", (), {"purify": lambda _, pixels, context: pixels.flip(1).double()})()
    model = guard(["randomized-smoothing:votes=15,sigma=0.01", flip]).model
    assert torch.equal(model.answer(PIXELS)[0].argmax(1), 2 - DATA[1][:16])


@pytest.mark.parametrize(("option", "value"), [("attack", "mine.py:Posterise"), ("epochs", 10**12)])
def test_a_folder_runs_no_code_and_asks_for_no_endless_work(option, value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("open('ran', 'w')")
    guard("binary-detector:epochs=1", out="out")
    record = json.loads((file := Path("out/model/stockade.json")).read_text())
    record["guards"][0]["options"][option] = value
    file.write_text(json.dumps(record))
    with pytest.raises(InputError, match=option):
        stockade.load("out/model")
    assert not Path("ran").exists()


def test_a_users_own_guard_runs_only_when_the_call_names_it(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    np.savez(tmp_path / "data.npz", images=DATA[0].permute(0, 2, 3, 1).numpy(), labels=DATA[1].numpy())
    name, folder = f"{tmp_path}/mine.py:Posterise:levels=5", tmp_path / "out" / "model"
    assert guard(name, audited=10, out=folder.parent).audit.robust_correct == 0
    with pytest.raises(InputError, match=r"--guard file\.py:Posterise"):
        stockade.load(folder)
    with pytest.raises(InputError, match="'levels': 5"):
        stockade.load(folder, guard=name.replace("=5", "=6"))
    assert stockade.attack(folder, DATA, THREAT, method="pgd", guard=name, first=8).robust_correct == 0
    flags = f"--model {folder} --guard {name} --data {tmp_path}/data.npz --first 8 --eps 0.2 --min-robust 0.1"
    assert main(["audit", *flags.split()]) == 1


def test_a_deployed_guards_draws_do_not_follow_the_seed(monkeypatch):
    monkeypatch.undo()  # the operating system's own source again
    model, answers = guard("random-resize-pad").model, []
    for _ in range(2):
        torch.manual_seed(0)
        answers.append(model(DATA[0][:64]))
    assert not torch.equal(*answers)


@pytest.mark.parametrize(("outputs", "ending"), [(2, nn.Softmax(1)), (1, nn.Sigmoid())], ids=str)
def test_a_model_that_ends_in_probabilities_gives_logits_behind_its_guards(outputs, ending):
    gap = Calls(victim(), lambda net, x: net(x)[:, :2] if outputs == 2 else net(x)[:, :2].diff())
    data = shaded_images(classes=2)
    report = guard(
        ["dropout-uncertainty:draws=5", "bit-depth:bits=8"], nn.Sequential(gap, ending), L2(3), data, audited=8
    )
    assert torch.allclose(report.model(PIXELS).diff(), victim()(PIXELS)[:, :2].diff(), atol=0.2)
    assert report.audit.robust_correct == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": ["crop-rescale", "kde"]}, "must come before"),
        ({"method": ["thermometer", "jpeg"]}, "no guard can follow"),
        ({"method": "pgd"}, "role attack"),
        ({"method": object()}, "no guard"),
        ({"method": "jpeg:quality=0"}, "between 1 and 100"),
        ({"method": "lid:layers=nope"}, "no layer 'nope'"),
        ({"false_alarms": 5}, "write 0.05"),
        ({"false_alarms": 0.001}, "needs 1,000 held-out images"),
        ({"method": "lid", "threat": Linf(1e-4), "data": (DATA[0][:130], DATA[1][:130])}, "too few"),
        ({"method": type("Bad", (), {"score": lambda _, pixels, context: pixels})()}, r"shape \(3,\)"),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        guard(**{"method": "kde"} | options)


def test_guards_are_never_dropped_unnoticed(tmp_path):
    report = guard("kde", out=tmp_path / "out")
    folder = tmp_path / "out" / "model"
    assert "may have been trained" in report.warnings[-1]
    assert isinstance(stockade.load(folder, mean=0.1), Guarded)
    shutil.copy(folder / "model.safetensors", tmp_path / "bare.safetensors")
    calls = {
        "holds neither": lambda: stockade.load(folder, weights=tmp_path / "bare.safetensors"),
        "Train the bare": lambda: stockade.train(folder, DATA),
        "guards already": lambda: guard("jpeg", folder),
        "lies inside": lambda: stockade.audit(nn.Sequential(report.model), DATA, THREAT),
        "No proof covers": lambda: stockade.certify(folder, DATA, Linf(0.01)),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()
    record = json.loads((folder / "stockade.json").read_text())
    record["guards"][0]["id"] = "pgd"
    (folder / "stockade.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="unknown"):
        stockade.load(folder)


def test_compare_makes_a_table_of_guards_and_goes_on_where_it_was(tmp_path, monkeypatch):
    np.savez(tmp_path / "data.npz", images=DATA[0].permute(0, 2, 3, 1).numpy(), labels=DATA[1].numpy())
    (file := tmp_path / "guards.toml").write_text(
        'data = "data.npz"\nmodel = "plain"\neps = 0.3\naudited = 9\n'
        'run = [{ guards = ["kde", "jpeg"] }, { guards = "jpeg", eps = 0.001 }]\n'
        '[[base]]\nname = "plain"\ndata = "data.npz"\nmodel = "small-cnn-8"\nmethod = "standard"\nepochs = 5'
    )
    first = stockade.compare(file, out=tmp_path / "out")
    assert [(row[0], row[1], row[4], row[-1]) for row in first.cells()[1:]] == [
        ("kde + jpeg", "9", "0.0%", ""),
        ("jpeg", "9", "100.0%", "plain at Linf 0.001"),
    ]
    monkeypatch.setattr("stockade.commands.guard_rows.guard", None)
    assert stockade.compare(file, out=tmp_path / "out", resume=True).cells() == first.cells()


def test_the_example_has_every_guard():
    from stockade.files.experiment import read_experiment

    folder = Path(__file__).parents[2]
    runs = read_experiment(folder / "examples/guards.toml", [folder / "reference/nets.py"]).runs
    assert {text.partition(":")[0] for run in runs for text in run["guards"]} == set(AGAINST_NOISE)
