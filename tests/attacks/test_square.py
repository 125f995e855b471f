import pytest
import torch
from toys import at_centre, labelled_by, linear, model_a, model_b, small_cnn

from stockade.attacks.square import Square
from stockade.core.classifier import Classifier
from stockade.core.errors import InputError
from stockade.core.problem import Problem
from stockade.core.threats import L1, L2, Linf


def watched(network):
    """A classifier without gradients, and the list of batches that it was asked about."""
    queries = []

    def forward(points):
        assert not torch.is_grad_enabled()
        queries.append(points)
        return network(points).detach()

    return Classifier(forward), queries


def random_linear(threat, share):
    """An 8x8 two-class model, and a budget of `share` times the exact distance to its boundary."""
    weights = torch.randn(64, generator=torch.Generator().manual_seed(0))
    dual = {Linf: weights.abs().sum(), L2: weights.norm(), L1: weights.abs().max()}[threat]
    network = linear(torch.stack([weights, 0 * weights]), [1 - weights.sum() / 2, 0])
    return network, Problem.of(torch.full((4, 1, 8, 8), 0.5), torch.zeros(4).long(), threat(share / float(dual)))


@pytest.mark.parametrize(("threat", "enough"), [(Linf, 1.5), (L2, 1.5), (L1, 3)])
def test_succeeds_beyond_the_exact_distance_and_never_within(threat, enough):
    for share, queries, expected in ((enough, 5000, True), (0.99, 200, False)):
        network, problem = random_linear(threat, share)
        points = Square(queries=queries).perturb(watched(network)[0], problem)
        assert problem.threat.contains(problem.clean, points).all()
        assert problem.solved(network(points)).tolist() == [expected] * 4


@pytest.mark.parametrize("threat", [Linf, L2, L1])
def test_keeps_the_best_query(threat):
    network, problem = random_linear(threat, 0.9)
    model, queries = watched(network)
    points, margins = Square(queries=100).search(model, problem)
    assert len(queries) == 101
    assert torch.allclose(margins, torch.stack([problem.margin(network(query)) for query in queries[1:]]).amax(0))
    assert torch.allclose(margins, problem.margin(network(points)))


def test_linf_starts_from_stripes_and_every_query_is_a_new_corner_of_the_ball():
    model, queries = watched(lambda points: torch.tensor([[1.0, 0.0]]))
    Square(queries=200, p_init=0.1).perturb(
        model, Problem.of(torch.full((1, 1, 4, 6), 0.5), torch.tensor([0]), Linf(0.1))
    )
    stripes, proposals = queries[1], torch.cat(queries[2:])
    assert (stripes == stripes[:, :, :1]).all()
    assert torch.allclose((proposals - 0.5).abs(), torch.tensor(0.1))
    assert (proposals != stripes).flatten(1).any(1).all()
    assert (proposals != stripes).any(0).all(), "the last row and column are within reach too"


def test_l2_spends_the_whole_budget():
    network, problem = random_linear(L2, 0.9)
    model, queries = watched(network)
    Square(queries=30).perturb(model, problem)
    assert torch.allclose(problem.threat.size(torch.cat(queries[1:]) - 0.5), torch.tensor(problem.threat.eps))


def test_squares_shrink_on_schedule():
    problem = Problem.of(torch.zeros(1, 3, 32, 32), torch.tensor([0]), Linf(0.1))
    assert [Square(rescale=False).side(step, problem) for step in (0, 10, 11, 51, 4001)] == [29, 29, 20, 14, 3]
    assert [Square(queries=1000).side(step, problem) for step in (1, 2, 801)] == [29, 20, 1]
    assert Square(rescale=False).side(11, Problem.of(problem.clean, problem.labels, L2(1))) == 21


def test_continues_from_a_start():
    network, problem = random_linear(Linf, 0.9)
    start, reached = Square(queries=300).search(Classifier(network), problem)
    given = start.clone()
    _, margins = Square(queries=5).search(Classifier(network), problem, start)
    assert (margins >= reached).all()
    assert torch.equal(start, given)


def test_reaches_a_target_past_a_nearer_class():
    problem = at_centre(Linf(0.45), target=1)
    assert model_b()(Square(queries=200).perturb(Classifier(model_b()), problem)).argmax() == 1


def test_broken_rows_leave():
    network = small_cnn()
    model = Classifier(network)
    problem = Problem.of(*labelled_by(network, 8), Linf(0.3))
    assert problem.solved(network(Square().perturb(model, problem))).all()
    assert model.passes.forward < 500


def test_eps_0_changes_nothing_and_no_eps_is_refused():
    assert torch.equal(Square().perturb(Classifier(model_a()), at_centre(L2(0))), at_centre(L2(0)).clean)
    with pytest.raises(InputError, match="eps"):
        Square().perturb(Classifier(model_a()), at_centre(L2()))
