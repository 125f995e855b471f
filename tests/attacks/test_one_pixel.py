import pytest
import torch
from toys import at_centre, linear, model_b

from stockade.attacks.one_pixel import OnePixel, parents
from stockade.core.classifier import Classifier
from stockade.core.errors import InputError
from stockade.core.noise import Noise
from stockade.core.problem import Problem
from stockade.core.threats import L0


def grey(threat, channels=1):
    return Problem.of(torch.full((1, channels, 8, 8), 0.5), torch.tensor([0]), threat)


def behind_by(gap, weights):
    """Class 1 has these weights, and trails by `gap` on a grey image."""
    return linear(torch.stack([0 * weights, weights]).flatten(1), [gap + weights.sum() / 2, 0])


def test_finds_the_one_pixel_that_counts_without_gradients():
    weights = torch.zeros(3, 8, 8)
    weights[:, 7, 2] = torch.tensor([1, -1, 1])
    model = Classifier(behind_by(1.4, weights))
    points = OnePixel().perturb(model, grey(L0(), channels=3))
    assert (points != 0.5).any(1)[0].nonzero().tolist() == [[7, 2]]
    assert model(points).argmax() == 1
    assert model.passes.backward == 0
    assert model.passes.forward < 400 * 100, "it stops at the first success"


@pytest.mark.parametrize("scale", [1, 1000])
def test_evolution_gets_further_than_as_many_random_tries(scale):
    network = behind_by(scale * 1.42, scale * torch.linspace(0, 1, 64).view(1, 8, 8))
    problem = grey(L0(3))
    evolved = OnePixel(population=40, generations=100).perturb(Classifier(network), problem)
    drawn = OnePixel(population=4040, generations=0).perturb(Classifier(network), problem)
    assert problem.solved(network(evolved))
    assert not problem.solved(network(drawn))
    assert problem.distance(evolved) == 3


def test_returns_the_fittest_query_within_its_query_budget():
    network, seen = behind_by(9, torch.linspace(-1, 1, 64).view(1, 8, 8)), []
    model = Classifier(lambda points: (seen.append(points), network(points))[1])
    points = OnePixel(pixels=2, population=10, generations=5).perturb(model, grey(L0()))
    candidates = torch.cat(seen[1:])
    assert len(candidates) == 10 * 6
    assert L0().size(candidates - 0.5).max() == 2
    assert network(points)[0, 1].item() == pytest.approx(network(candidates)[:, 1].max().item())


def test_reaches_a_target_past_an_easier_class():
    points = OnePixel(population=20).perturb(Classifier(model_b()), at_centre(L0(), target=1))
    assert model_b()(points).argmax() == 1


def test_parents_are_distinct_and_all_orders_occur():
    triples = torch.stack(parents(Noise.seeded(0, torch.arange(200)), 4), 2).flatten(0, 1).unique(dim=0)
    assert len(triples) == 4 * 3 * 2
    assert triples.sort(1).values.diff(dim=1).all()


def test_the_budget_limits_the_pixels():
    model = Classifier(model_b())
    assert (OnePixel().perturb(model, at_centre(L0(0))) == 0.5).all()
    with pytest.raises(InputError, match="budget"):
        OnePixel(pixels=3).perturb(model, at_centre(L0(2)))
