import numpy as np
import pytest
import torch

from stockade.attacks.planes import smallest_move


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_room_that_runs_out_is_made_up_elsewhere(norm):
    move = smallest_move(torch.tensor([[0.5, 0.02]]), torch.tensor([[3.0, -4.0]]), torch.tensor([0.5]), norm)
    assert move[0].tolist() == pytest.approx([0.14, -0.02], abs=1e-5)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_a_plane_out_of_reach_takes_all_the_useful_room(norm):
    move = smallest_move(torch.tensor([[0.5, 0.2, 0.3]]), torch.tensor([[3.0, -4, 0]]), torch.tensor([-9.0]), norm)
    assert move[0].tolist() == pytest.approx([-0.5, 0.8, 0])


def by_bisection(point, normal, gap, norm):
    signs, slopes = np.sign(normal * gap), np.abs(normal)
    room = np.where(signs > 0, 1 - point, point)
    ranks = np.argsort(np.argsort(-slopes))
    low, high = 0.0, 1e6
    for _ in range(60):
        level = (low + high) / 2
        sizes = np.clip({"linf": level, "l2": level * slopes, "l1": level - ranks}[norm], 0, room)
        low, high = (level, high) if sizes @ slopes < abs(gap) else (low, level)
    return signs * sizes


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_agrees_with_bisection_when_many_pixels_sit_on_a_bound(norm):
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(12, 600, generator=generator).clamp(0, 1)
    normals = torch.randn(12, 600, generator=generator)
    gaps = torch.logspace(-2, 2.3, 12) * torch.tensor([1, -1]).repeat(6)
    for move, *row in zip(smallest_move(points, normals, gaps, norm), points, normals, gaps, strict=True):
        expected = by_bisection(*(part.double().numpy() for part in row), norm)
        assert np.abs(move.numpy() - expected).max() <= 2e-3 * np.abs(expected).max()
