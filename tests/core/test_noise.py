import pytest
import torch

from stockade.core.noise import Noise
from stockade.core.statistics import wilson_interval


def test_a_row_draws_the_same_in_any_company():
    together, alone = Noise.seeded(1, torch.arange(5)), Noise.seeded(1, torch.tensor([3]))
    together[torch.tensor([0, 1])].uniform(7)
    for _ in range(3):
        assert torch.equal(together[2:].normal(2, 3)[1], alone.normal(2, 3)[0])


def test_streams_differ_by_seed_row_turn_and_fork():
    noise = Noise.seeded(0, torch.arange(2))
    twins = noise[torch.tensor([0, 0])].fork(torch.arange(2))
    draws = [noise[:].uniform(4), noise[:].uniform(4), twins.uniform(4), Noise.seeded(1, torch.arange(2)).uniform(4)]
    assert len(torch.cat(draws).unique(dim=0)) == 8


def test_distributions():
    noise = Noise.seeded(0, torch.arange(20_000))
    assert noise.integers(4).bincount().tolist() == pytest.approx([5000] * 4, rel=0.05)
    assert noise.normal().std().item() == pytest.approx(1, abs=0.03)
    assert noise[:1].uniform(3, 400, 400).mean().item() == pytest.approx(0.5, abs=0.01)


def test_wilson_interval():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe 1998, example 1
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert wilson_interval(20, 20)[1] == 1
