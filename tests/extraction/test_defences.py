"""The defences that change a model's answers."""

import copy
import math

import pytest
import torch
from backdoored import TEST, TRAIN, toy
from guarding import DATA, victim
from hypothesis import given
from hypothesis import strategies as st
from lessons import CPU
from torch import nn

import stockade
from stockade import InputError, Linf
from stockade.core import catalogue
from stockade.core.guarded import Context, Guard, Guarded, Pipeline, State
from stockade.core.model import Card
from stockade.core.outputs import Readout
from stockade.extraction.apmsa import Apmsa
from stockade.extraction.coarsening import ReverseSigmoid, Rounding, TopK
from stockade.extraction.costs import Costs, calibration_error
from stockade.extraction.misinformation import AdaptiveMisinformation, PredictionPoisoning, turns
from stockade.extraction.oracle import Oracle
from stockade.extraction.stand_ins import Bodame, _read

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")
PIXELS, Y, EVEN = TEST[:96].pixels(), torch.tensor([[0.7, 0.2, 0.1]]), torch.full((1, 3), 1 / 3)


def answer(method, *rows):
    """Through the pipeline, for a model whose probabilities are these."""
    logits = torch.as_tensor(rows).log()
    return served(method, logits)


def served(method, logits):
    state = State(net=lambda pixels: torch.zeros_like(logits))
    pipeline = Pipeline([Guard(method, state, {})], lambda _: logits, nn.Identity())
    return pipeline.serve(torch.zeros(len(logits), 1, 1, 1))[0]


def close(found, *expected):
    return torch.allclose(found.flatten(), torch.tensor(expected).float(), atol=1e-4)


def guarded(method, **options):
    return stockade.guard(toy(backdoored=False), TRAIN[:1000], method=method, test_data=TEST[:300], **options)


@pytest.mark.parametrize("name", catalogue.ids("extraction-defence"))
def test_every_defence_gives_steady_probabilities_and_opens_again(name, tmp_path):
    report = stockade.guard(victim(), DATA, method=name, out=tmp_path)
    opened, pixels = stockade.load(tmp_path / "model"), DATA[0][:16]
    answers = report.model.probabilities(pixels)
    assert (answers >= 0).all()
    assert torch.allclose(answers.sum(1), torch.ones(16), atol=1e-5)
    with torch.inference_mode():
        assert torch.allclose(opened(pixels.clone()).softmax(1), answers, atol=1e-5)
        assert torch.allclose(torch.cat([opened.probabilities(one[None]) for one in pixels]), answers, atol=2e-3)
    assert torch.allclose(Oracle.of(opened, CPU)(pixels), answers, atol=2e-3)
    assert report.audit is None
    assert report.honest["accuracy"] > 0.85
    if getattr(opened.guards[0].method, "keeps_label", False):
        assert report.honest["labels_changed"] == 0
    if hasattr(opened.guards[0].state, "key"):
        assert (tmp_path / "model" / "guards.safetensors").stat().st_mode & 0o77 == 0


@given(
    st.lists(st.sampled_from([-1e30, -200.0, -1.0, 0.0, 1e-7, 0.3, 1.0, 90.0, 1e30]), min_size=2, max_size=14),
    st.sampled_from(
        [TopK(k=2), Rounding(decimals=0), ReverseSigmoid(beta=1, gamma=3), PredictionPoisoning(keeps_label=True)]
    ),
)
def test_extreme_logits_give_probabilities_with_the_same_label(logits, method):
    answers = served(method, logits := torch.tensor([logits]))
    assert (answers >= 0).all()
    assert abs(answers.sum() - 1) < 1e-5
    assert answers.argmax() == answers.clamp_min(1e-38).log().argmax() == logits.argmax()


def test_top_k_and_rounding():
    assert close(answer(TopK(k=2), [0.5, 0.3, 0.2]), 0.625, 0.375, 0)
    assert close(answer(TopK(k=3), [0.5, 0.3, 0.2]), 0.5, 0.3, 0.2)
    assert close(answer(TopK(k=2), [0.6, 0.2, 0.2]), 0.75, 0.25, 0)
    assert close(answer(Rounding(decimals=1), [0.62, 0.27, 0.11]), 0.6, 0.3, 0.1)
    assert answer(Rounding(decimals=1), [0.46, 0.54]).argmax() == 1
    assert close(answer(Rounding(decimals=1), [0.0099] * 99 + [0.0199]), *[0] * 99, 1)


def test_reverse_sigmoid():
    assert close(answer(ReverseSigmoid(beta=0.5, gamma=0.5), [0.7, 0.2, 0.1]), 0.56032, 0.24507, 0.19461)
    assert close(answer(ReverseSigmoid(beta=0), [0.7, 0.2, 0.1]), 0.7, 0.2, 0.1)
    near = [0.4, 0.35, 0.25]
    assert close(answer(ReverseSigmoid(beta=1, gamma=1.5, keeps_label=False), near), 0.32152, 0.33283, 0.34565)
    assert close(answer(ReverseSigmoid(beta=1, gamma=1.5), near), 0.34565, 0.33283, 0.32152)


def test_defences_apply_in_the_order_given():
    def stacked(*methods):
        guards = [Guard(method, State(), {}) for method in methods]
        return Pipeline(guards, lambda _: Y.log(), nn.Identity()).serve(torch.zeros(1, 1, 1, 1))[0]

    assert close(stacked(ReverseSigmoid(), TopK()), 1, 0, 0)
    assert stacked(TopK(), ReverseSigmoid()).min() > 0.1


@pytest.mark.parametrize("stack", [["top-k", "jpeg"], ["rounding", "apmsa"], ["bodame", "jpeg"]])
def test_an_order_that_cannot_work_is_refused(stack):
    with pytest.raises(InputError, match=stack[0]):
        stockade.guard(victim(), DATA, method=stack)


def test_prediction_poisoning_turns_the_gradient():
    assert close(turns(Y, EVEN), 0.0243, 2.7184, 3.2572)
    assert close(PredictionPoisoning().poisoned(Y, EVEN), 0.50556, 0.14444, 0.35)
    torch.manual_seed(0)
    head, features = nn.Linear(5, 3, bias=False), torch.randn(1, 5)

    def gradient(target):
        return torch.autograd.grad(nn.functional.cross_entropy(head(features), target), head.weight)[0].flatten()

    angles = [2 - 2 * torch.cosine_similarity(gradient(one[None]), gradient(Y), 0).item() for one in torch.eye(3)]
    assert close(turns(Y, head(features).softmax(1)), *angles)


@pytest.mark.parametrize("classes", [4, 12])
def test_label_keeping_poison_respects_its_budget_and_still_turns(classes):
    answers, guesses = torch.randn(2, 50, classes, generator=torch.Generator().manual_seed(0)).softmax(2)
    poisoned = PredictionPoisoning(budget=0.4, keeps_label=True).poisoned(answers, guesses)
    assert torch.equal(poisoned.argmax(1), answers.argmax(1))
    assert (poisoned - answers).abs().sum(1).max() <= 0.4 + 1e-5
    full = PredictionPoisoning(budget=2, keeps_label=True).poisoned(answers, guesses)
    label = nn.functional.one_hot(answers.argmax(1), classes)
    ours, plain = (torch.cosine_similarity(guesses - one, guesses - answers) for one in (full, label))
    assert (ours <= plain + 1e-4).all()
    assert ours.mean() < plain.mean() - 0.1


@pytest.mark.parametrize("options", ["steps=1", "steps=3,bisections=0", "target=fixed", "rate=0.5"])
def test_apmsa_never_changes_a_label(options):
    model = guarded(f"apmsa:{options}").model
    assert torch.equal(model(PIXELS).argmax(1), toy(backdoored=False)(PIXELS).argmax(1))


def test_apmsa_answers_from_the_boundary():
    top = guarded("apmsa").model.probabilities(PIXELS).topk(2).values
    assert (top[:, 0] - top[:, 1]).median() < 0.05
    line = nn.Sequential(nn.Flatten(), nn.Linear(16, 2)).eval()
    line[1].weight.data, line[1].bias.data = torch.tensor([[1.0], [-1.0]]).repeat(1, 16), torch.tensor([-8.0, 8.0])
    model = Guarded(line, Card(), (), [Guard(Apmsa(), State(), {})], Readout("logits", 2))
    with torch.no_grad():
        answers = model.probabilities(torch.tensor([0.4, 0.45, 0.62]).view(3, 1, 1, 1).expand(-1, 1, 4, 4))
    assert answers.argmax(1).tolist() == [1, 1, 0]
    assert ((answers.amax(1) > 0.5) & (answers.amax(1) < 0.55)).all()


def test_apmsa_trusts_only_the_model_itself():
    model = toy(backdoored=False)
    answers = model(PIXELS).softmax(1).detach()
    biased = lambda pixels: model(pixels) + 0.5 * (model(pixels) == model(pixels).amax(1, keepdim=True))  # noqa: E731
    context = Context(Pipeline([], model, model).bare(PIXELS), State(), CPU, model, lambda x: biased(0.8 * x))
    found = Apmsa().respond(PIXELS, answers, context)
    assert torch.equal(found.argmax(1), answers.argmax(1))
    assert (found - answers).abs().sum(1).mean() > 0.1


def test_apmsas_loss():
    logits, label, rival = torch.tensor([[3.0, 1.0, 4.0]]), torch.tensor([0]), torch.tensor([1])
    change = (logits.softmax(1) - Y).abs().sum().item()
    assert close(Apmsa().loss(logits, label, rival, Y), 2 + 2 * 3 + 1 + 0.01 * change)


def test_a_defence_that_hides_gradients_does_not_fool_the_audit():
    model = stockade.guard(victim(), DATA, method=["apmsa", "top-k"]).model
    assert stockade.audit(model, DATA, Linf(0.3), first=16).robust_correct == 0
    relabelling = stockade.guard(victim(), DATA, method="prediction-poisoning").model
    assert stockade.audit(relabelling, DATA, Linf(0.001), first=4, min_robust=0).passed is False


def test_misinformation_switches_at_tau():
    method, wrong = AdaptiveMisinformation(), torch.tensor([[0.0, 1.0]])
    for top, expected in (0.99, 0.99), (0.5, 0.0), (0.9, 0.45):
        assert close(method.mixed(torch.tensor([[top, 1 - top]]), wrong, 0.9), expected, 1 - expected)


def test_misinformation_lies_about_outliers_and_seldom_to_honest_users():
    others = torch.rand(300, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    report = guarded("adaptive-misinformation", extra_data=others[:200])
    net, tau = report.model.guards[0].state.net, report.model.guards[0].state.tau
    assert (net["wrong"](PIXELS).argmax(1) == TEST.labels[:96]).float().mean() < 0.03
    assert (net["right"](others[200:]).softmax(1).amax(1) < tau).float().mean() > 0.9
    assert (net["right"](TEST[300:].pixels()).softmax(1).amax(1) < tau).float().mean() < 0.07


def plane(count, shift):
    points = torch.randn(count, 2, dtype=torch.float64) + torch.tensor(shift)
    return nn.functional.pad(points, (0, 1), value=1), torch.stack([2 * points[:, 0], -2 * points[:, 0]], 1)


def test_bodame_differentiates_through_the_thief_and_misleads_a_new_one():
    torch.manual_seed(0)
    method, honest, queries = Bodame(steps=30), plane(200, (0.0, 0.0)), plane(200, (0.0, 4.0))
    start, nothing = torch.zeros(3, 2, dtype=torch.float64), torch.zeros(3, 2, dtype=torch.float64)
    near = (0.01 * torch.randn_like(start)).requires_grad_()
    assert torch.autograd.gradcheck(lambda change: method.objective(change, honest, queries, start), near)
    assert all(
        Bodame(steps=steps).slack(Bodame(steps=steps).solve(honest, queries), honest) > 0 for steps in range(1, 9)
    )

    def error(change):
        copy = honest[0] @ method.thief(change, queries, start)
        return (copy.softmax(1) - honest[1].softmax(1)).square().sum(1).mean()

    assert error(method.solve(honest, queries)) > 1.15 * error(nothing)


def test_each_fuzzy_head_is_wrong_on_its_own_class_and_the_vote_is_right():
    model = stockade.guard(victim(), DATA, method="fuzzy-output").model
    state = model.guards[0].state
    heads = state.net(_read(DATA[0], Context(model.pipeline.bare(DATA[0]), state, CPU))[0]).argmax(2)
    right, own = heads == DATA[1][:, None], DATA[1][:, None] == torch.arange(3)
    assert right[own].float().mean() < 0.1 < 0.9 < right[~own].float().mean()
    answers = model.probabilities(DATA[0])
    assert (answers.argmax(1) == DATA[1]).float().mean() >= 0.99
    assert answers.amax(1).min() >= 0.55
    assert (answers.amax(1) < 0.7).float().mean() > 0.15  # where the head that was picked is the wrong one


def test_calibration_error():
    answers, labels = torch.tensor([[0.9, 0.1]] * 2 + [[0.4, 0.6]] * 2), torch.tensor([0, 1, 1, 1])
    assert math.isclose(calibration_error(answers, labels), 0.4, abs_tol=1e-6)


def test_the_audit_keeps_a_defence_whose_confidences_decide_a_later_ones_labels():
    model = stockade.guard(victim(), DATA, method=["reverse-sigmoid:beta=1", "prediction-poisoning", "top-k"]).model
    pixels, labels = DATA[0][:48], DATA[1][:48]
    right = int((model(pixels).argmax(1) == labels).sum())
    assert right < 48
    assert stockade.audit(model, (pixels, labels), Linf(0)).clean_correct == right
    marked = stockade.guard(victim(), DATA, method=["rounding", "dawn"]).model
    assert stockade.audit(marked, DATA, Linf(0.001), first=4).guards["stack"] == ["dawn"]


def test_a_rejected_image_is_wrong_and_has_no_probabilities_to_judge():
    before = torch.tensor([[0.75, 0.25]] * 4)
    after = before * torch.tensor([1, 1, 0, 0])[:, None]
    figures = Costs(before, after, torch.zeros(4, dtype=torch.long), (0, 0)).figures()
    assert (figures["accuracy"], figures["distortion"], figures["calibration_error"]) == (0.5, 0, 0.25)
    model = stockade.guard(victim(), DATA, method=["feature-squeezing", "top-k"], false_alarms=0.3, audited=0).model
    assert (rejected := model.rejects(DATA[0][:64])).any()
    assert torch.equal(model.probabilities(DATA[0][:64]).any(1), ~rejected)


class Rounded(nn.Module):
    def forward(self, pixels):
        return (pixels * 255).round() / 255


def test_apmsa_says_when_it_gives_the_plain_answer():
    for model, warned in (victim(), False), (nn.Sequential(Rounded(), victim()), True):
        report = stockade.guard(model, (DATA[0][:60], DATA[1][:60]), method="apmsa:rate=0.05,steps=10")
        assert any("plain answer" in warning for warning in report.warnings) == warned


def test_apmsa_works_when_opened_in_inference_mode_or_in_float64(tmp_path):
    model, pixels = stockade.guard(victim(), DATA, method="apmsa:steps=5", out=tmp_path).model, DATA[0][:4]
    expected = model.probabilities(pixels)
    with torch.inference_mode():
        assert torch.allclose(stockade.load(tmp_path / "model").probabilities(pixels), expected, atol=2e-3)
    assert torch.allclose(copy.deepcopy(model).double().probabilities(pixels.double()).float(), expected, atol=2e-3)
