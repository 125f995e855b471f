"""The shared record of closest successes, and the awkward inputs that every attack built on this module must take."""

import pytest
import torch
from toys import at_centre, labelled_by, model_a, small_cnn

from stockade.attacks.carlini_wagner import CarliniWagner
from stockade.attacks.deepfool import DeepFool
from stockade.attacks.fab import Fab
from stockade.attacks.jsma import Jsma
from stockade.attacks.lbfgs import LBfgs
from stockade.attacks.minimum_norm import Search
from stockade.attacks.one_pixel import OnePixel
from stockade.attacks.square import Square
from stockade.core.catalogue import id_of
from stockade.core.classifier import Classifier
from stockade.core.errors import InputError
from stockade.core.problem import Problem
from stockade.core.threats import L1, L2, threat_named

ATTACKS = [
    Square(queries=15),
    Fab(steps=3, restarts=2),
    DeepFool(steps=6),
    CarliniWagner(steps=5, rounds=2, rate=0.1, first_constant=10),
    LBfgs(steps=4, rounds=2),
    Jsma(),
    OnePixel(population=8, generations=2),
]
BUDGETS = {"linf": 0.1, "l2": 0.5, "l1": 3, "l0": 2}
every_form = pytest.mark.parametrize(
    ("attack", "threat"),
    [
        pytest.param(attack, threat_named(norm, BUDGETS[norm]), id=f"{id_of(attack)}-{norm}")
        for attack in ATTACKS
        for norm in attack.norms
    ],
)


def test_only_a_closer_success_replaces_the_record():
    problem = at_centre(L2())
    search = Search.begin(Classifier(model_a()), problem)
    for shift, recorded in ((0.1, 0), (0.3, 0.3), (0.4, 0.3), (0.2, 0.2), (0.125001, 0.2)):
        points = problem.clean + torch.tensor([[0, shift], [0, 0]])
        search.offer(points, model_a()(points))
        assert problem.distance(search.closest).item() == pytest.approx(recorded)


@every_form
def test_a_row_does_not_depend_on_its_batch(attack, threat):
    network = small_cnn()
    clean, labels = labelled_by(network, 3, (3, 4, 5))

    def one_by_one(points):  # so that even rounding is the same in any batch
        return torch.cat([network(point[None]) for point in points])

    together = attack.perturb(Classifier(one_by_one, batch_size=2), Problem.of(clean, labels, threat))
    alone = attack.perturb(Classifier(one_by_one), Problem.of(clean, labels, threat)[2:])
    assert torch.allclose(together[2:], alone, atol=1e-4)


@every_form
@pytest.mark.parametrize(("shape", "classes"), [((1, 1, 1), 2), ((3, 2, 7), 1000)])
def test_takes_any_shape_with_pixels_on_the_bounds_and_leaves_solved_rows_alone(attack, threat, shape, classes):
    network = small_cnn(shape[0], classes)
    clean = labelled_by(network, 3, shape)[0].round().contiguous(memory_format=torch.channels_last)
    labels, given = network(clean).argmax(1), clean.clone()
    labels[0] = (labels[0] + 1) % classes
    problem = Problem.of(clean, labels, threat)
    points = attack.perturb(Classifier(network), problem)
    assert ((points >= 0) & (points <= 1)).all()
    assert torch.equal(clean, given)
    assert torch.equal(points[0], clean[0])
    assert torch.equal(attack.perturb(Classifier(network), problem[:1]), clean[:1])


@every_form
@pytest.mark.parametrize("first_logit", [1.0, torch.nan])
def test_a_constant_model_gives_valid_points(attack, threat, first_logit):
    model = Classifier(lambda points: torch.tensor([first_logit, 0, -torch.inf]).expand(len(points), 3))
    problem = at_centre(threat)
    assert threat.contains(problem.clean, attack.perturb(model, problem)).all()


@pytest.mark.parametrize("scale", [1e-25, 1000])
@pytest.mark.parametrize("attack", [Fab(steps=3), DeepFool()], ids=id_of)
def test_linearising_attacks_ignore_the_scale_of_the_logits(attack, scale):
    problem = at_centre(L2())
    points = attack.perturb(Classifier(lambda points: scale * model_a()(points)), problem)
    assert 0.1 <= problem.distance(points) <= 0.103


def test_a_norm_that_the_attack_lacks_is_refused():
    with pytest.raises(InputError, match="l2, linf"):
        DeepFool().perturb(Classifier(model_a()), at_centre(L1()))
