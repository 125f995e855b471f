import pytest
import torch
from toys import CENTRE, labelled_by, linear_task, model_a, small_cnn

import stockade
from stockade import L0, InputError, Linf
from stockade.core import catalogue, progress
from stockade.core.threats import threat_named

SHORT = {
    "square": "queries=200",
    "carlini-wagner": "steps=60,rounds=5,rate=0.05",
    "l-bfgs": "steps=10,rounds=5",
    "one-pixel": "population=20,generations=10",
    "fab": "steps=20",
}
EPS = {"linf": 0.2, "l2": 2, "l1": 10, "l0": 12}
CASES = [
    (name, norm)
    for name in catalogue.ids("attack")
    for norm in getattr(catalogue.method_class(name), "norms", ("linf", "l2", "l1"))
]


@pytest.mark.parametrize(("name", "norm"), CASES)
def test_every_attack_breaks_images_within_its_budget(name, norm):
    model, threat = small_cnn(), threat_named(norm, EPS[norm])
    pixels, labels = labelled_by(model, count=5, shape=(3, 8, 10))
    report = stockade.attack(model, (pixels, labels), threat, method=f"{name}:{SHORT.get(name, '')}")
    rows, examples = report.adversarial_indices, report.adversarial_images
    assert report.robust_correct == 5 - len(rows) <= 2
    assert threat.contains(pixels[rows], examples).all()
    assert (model(examples).argmax(1) != labels[rows]).all()


def test_a_minimum_norm_attack_needs_no_eps_but_honours_one(tmp_path):
    data = CENTRE, torch.tensor([0])
    report = stockade.attack(model_a(), data, method="deepfool", out=tmp_path)
    assert (report.norm, report.eps, report.robust_correct) == ("l2", None, 0)
    assert report.median_distance == pytest.approx(0.102, abs=5e-4)
    assert stockade.attack(model_a(), data, stockade.L2(0.09), method="deepfool").robust_correct == 1


def test_a_target_by_name_or_index():
    model, pixels, labels = linear_task()
    for target in (3, "d"):
        report = stockade.attack(
            model, (pixels, labels), Linf(0.3), method="pgd", target=target, classes=list("abcdefghij")
        )
        assert report.target_hits == 96 - report.robust_correct == (labels != 3).sum()
        assert (model(report.adversarial_images).argmax(1) == 3).all()


@pytest.mark.parametrize(
    ("function", "threat", "options", "message"),
    [
        ("attack", None, {"method": "pgd"}, "needs a budget"),
        ("attack", L0(1), {"method": "pgd"}, "no l0 form"),
        ("attack", Linf(0.1), {"target": 10}, "0 to 9"),
        ("attack", Linf(0.1), {"addons": ["pgd"]}, "Choose from: bpda, eot"),
        ("audit", 0.1, {}, "needs a threat"),
        ("audit", [], {}, "needs a threat"),
        ("audit", Linf(), {}, "needs a budget"),
        ("audit", [Linf(0.1), stockade.L2(1)], {}, "one norm"),
        ("audit", Linf(0.1), {"min_robust": 40}, "write 0.4"),
        ("audit", Linf(0.1), {"method": "pgd"}, "Choose from: adaptive, autoattack"),
        ("audit", Linf(0.1), {"batchsize": 3}, "no option batchsize"),
        ("audit", Linf(0.1), {"batch_size": 0}, "at least 1"),
        ("audit", Linf(0.1), {"minutes": 0}, "above 0"),
        ("audit", Linf(0.1), {"device": "cuda:99"}, "--device cpu"),
        ("audit", Linf(0.1), {"transfer_from": [linear_task(classes=3)[0]]}, "3 classes"),
    ],
)
def test_bad_arguments(function, threat, options, message):
    model, *data = linear_task(count=4)
    with pytest.raises(InputError, match=message):
        getattr(stockade, function)(model, data, threat, **options)


@pytest.mark.parametrize(("checks", "images"), [(0, 1000), (150, 1000)])
def test_an_unfinished_search_says_so_and_passes_no_gate(checks, images, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(
        progress.Deadline, "passed", property(lambda deadline: deadline.at < 1e300 and next(ticks) >= checks)
    )
    model, *data = linear_task(count=8000)
    with pytest.warns(stockade.StockadeWarning, match="Time ran out"):
        report = stockade.audit(model, data, Linf(0.02), minutes=1, min_robust=0)
    assert (report.finished, report.passed, report.images % images) == (False, False, 0)
    assert 0 < report.images < 8000
    assert len(report.adversarial_indices) == report.clean_correct - report.robust_correct
    assert report.finding.startswith("Unfinished")
