import math

import pytest
import torch
from owned import OTHER, OWN, marked, owner, permuted, references, suspect, thief, trained

import stockade
from stockade.attacks.pgd import Pgd
from stockade.core.problem import Problem
from stockade.ownership.deep_judge import jensen_shannon
from stockade.ownership.fingerprints import boundary_loss, conferrability
from stockade.ownership.removals import Distil, FineTune

JUDGE = "deep-judge:seeds=100,steps=200"


def test_the_boundary_loss_is_zero_only_just_across():
    logits = torch.tensor([[0.0, 5, -1], [0, 4, -1], [0, 5, 2]])
    assert boundary_loss(logits, torch.zeros(3).long(), torch.ones(3).long(), 5).tolist() == [0, 1, 2]
    assert boundary_loss(logits[:, :2], torch.zeros(3).long(), torch.ones(3).long(), 5).tolist() == [0, 1, 0]


def test_ipguard_stores_the_far_label_and_leaves_the_model():
    report = marked("ipguard:rate=0.01,steps=300,margin=1")
    assert report.model.digest() == trained().digest()
    assert (report.value, report.p_value) == (1, None)
    top = trained()(report.key.tensors["images"] / 255).topk(2)
    assert torch.equal(top.indices[:, 0], report.key.tensors["labels"])
    assert (top.values[:, 0] - top.values[:, 1]).median() > 0.9
    tuned = next(FineTune(mode="ftal", rate=0.001, epochs=1).remove(thief(trained()))).model
    found = stockade.verify(tuned, key=report.key, references=references())
    assert (found.p_value, found.verdict, found.null) == (1 / 4, "inconclusive", "reference-models")
    assert stockade.verify(references()[0], key=report.key, references=references()).verdict == "independent"


def test_conferrability():
    scores = conferrability(torch.tensor([0.9, 0.1]), torch.tensor([0.2, 0.8]))
    assert scores.tolist() == pytest.approx([0.72, 0.02])


@pytest.mark.slow
def test_conferrable_examples_part_copies_from_others_better_than_pgd():
    secret = marked("conferrable:epochs=8,steps=100,rate=0.005,eps=0.1").key
    copies = [next(Distil(epochs=8, rate=0.01, temperature=1).remove(thief(trained(), images=OWN))).model]

    def gap(pixels):
        labels = trained()(pixels).argmax(1)
        shares = [[(one(pixels).argmax(1) == labels).float().mean() for one in ones] for ones in (copies, references())]
        return torch.tensor(shares[0]).mean() - torch.tensor(shares[1]).mean()

    some = OTHER[:300]
    problem = Problem.of(some.pixels(), some.labels, stockade.Linf(0.1))
    plain = Pgd(stop_early=False).perturb(owner(trained()).view(trained()), problem)
    assert gap(secret.tensors["images"] / 255) > max(gap(plain), 0) + 0.1


def test_conferrable_keeps_only_changed_labels_and_needs_true_ones():
    method = "conferrable:models=1,epochs=1,steps=20,rate=0.02,threshold=0,points=10"
    assert stockade.mark(trained(), OWN[:400], method=method).value == 1
    with pytest.raises(stockade.InputError, match="None of the"):
        stockade.mark(trained(), OWN[:400], method=f"{method},eps=1e-6")
    with pytest.raises(stockade.InputError, match="labelled"):
        stockade.mark(trained(), OWN[:200].pixels(), method="conferrable")


def test_jensen_shannon_stays_finite_on_labels():
    assert jensen_shannon(torch.eye(3)[[0, 0]], torch.eye(3)[[1, 0]]).tolist() == pytest.approx([math.log(2), 0])


def test_deep_judge():
    secret = marked(JUDGE).key
    own = stockade.verify(trained(), key=secret, references=references())
    assert own.details["distances"] == pytest.approx(
        dict.fromkeys(["RobD", "JSD", "NOD", "NAD", "LOD", "LAD"], 0), abs=1e-4
    )
    assert (own.p_value, own.details["most_vote_copy"]) == (1 / 4, True)
    shuffled = secret.method.verify(suspect(permuted(trained(), 1, 3)), secret).details["distances"]
    assert (shuffled["RobD"], shuffled["JSD"] < 1e-6, shuffled["LOD"] > 1) == (0, True, True)
    other = stockade.verify(trained("cnn"), key=secret, references=references())
    assert set(other.details["distances"]) == {"RobD", "JSD"}
    assert not other.details["most_vote_copy"]
