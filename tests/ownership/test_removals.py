import pytest
import torch
from owned import OTHER, OWN, marked, thief, trained

import stockade
from stockade.ownership.removals import Distil, FineTune, Prune, Quantise, quantised, survivors

UCHIDA = "uchida:steps=100", "cnn"


@pytest.mark.parametrize("mode", ["ftll", "rtll", "ftal", "rtal"])
def test_the_modes_of_fine_tuning(mode):
    before = trained("cnn").state_dict()
    (attempt,) = FineTune(mode=mode, rate=1e-4, epochs=1).remove(thief(trained("cnn"), images=OTHER[:128]))
    after = attempt.model.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    if mode.endswith("ll"):
        assert changed == {"network.9.weight", "network.9.bias"}
    else:
        assert {"network.0.weight", "network.1.running_mean"} <= changed
    assert torch.allclose(before["network.9.weight"], after["network.9.weight"], atol=0.01) == mode.startswith("ft")


def test_pruning_takes_the_smallest_and_holds_them():
    weight = torch.tensor([0.1, -0.5, 0.3, -0.2])
    assert (weight * survivors([weight], 0.5)[0]).tolist() == pytest.approx([0, -0.5, 0.3, 0])
    assert [mask.sum() for mask in survivors([weight, weight / 100], 0.5)] == [4, 0]
    pruned, tuned = (next(Prune(epochs=n).remove(thief(trained(), images=OTHER[:256]))).model for n in (0, 1))
    first, second = (torch.cat([w.flatten() for w in one.parameters() if w.ndim > 1]) for one in (pruned, tuned))
    assert (first == 0).sum() == len(first) // 2
    assert torch.equal(first == 0, second == 0)
    assert not torch.equal(first, second)


def test_quantising():
    once = quantised(torch.tensor([-1, 0.2, 0.6]), 3)
    assert once.tolist() == pytest.approx([-1, 1 / 3, 2 / 3])
    assert torch.equal(quantised(once, 3), once)
    assert quantised(torch.zeros(2), 3).tolist() == [0, 0]
    assert len(next(Quantise(bits=3).remove(thief(trained()))).model.network[1].weight.unique()) <= 7


@pytest.mark.slow
def test_distilling_keeps_the_function_and_loses_the_mark():
    report = marked(*UCHIDA)
    student = next(Distil(epochs=6, rate=0.01).remove(thief(report.model, images=OWN))).model
    assert (student(OTHER.pixels()).argmax(1) == report.model(OTHER.pixels()).argmax(1)).float().mean() > 0.9
    assert 0.3 < stockade.verify(student, key=report.key).value < 0.7


def test_a_student_starts_afresh():
    report = marked(*UCHIDA)
    found = stockade.verify(report.model, OTHER[:200], key=report.key, after="removal-distil:epochs=1,rate=1e-6")
    assert (found.verdict, found.accuracy < 0.4) == ("independent", True)


def test_after_overwriting_only_the_owner_is_found_in_both_models():
    report = marked("uchida:steps=40,bits=24,rate=0.05")
    found = stockade.verify(report.model, OTHER, key=report.key, after="overwrite")
    assert [one["name"] for one in found.attempts] == ["overwritten", "overwritten with 96 bits"]
    for one in found.attempts:
        assert (one["rival_on_copy"]["verdict"], one["rival_on_original"]["verdict"]) == ("copy", "independent")
        assert one["dispute"] == ("owner" if one["verdict"] == "copy" else "no evidence")


def test_the_thief_gets_his_best_attempt_that_costs_at_most_five_points():
    report = marked()
    found = stockade.verify(report.model, OTHER, key=report.key, after="removal-prune:sweep=true")
    cheap = [one for one in found.attempts if one["accuracy"] >= found.accuracy_before - 0.05]
    assert 1 < len(cheap) < len(found.attempts)
    assert found.p_value == max(one["p_value"] for one in cheap)
    ruined = stockade.verify(report.model, OTHER, key=report.key, after="removal-prune:share=0.999")
    assert (ruined.verdict, ruined.removed) == ("independent", False)
    assert "costs more than 5 points" in ruined.finding
    assert stockade.verify(report.model, key=report.key, after="removal-quantise").accuracy is None
