import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stockade import InputError
from stockade.core.noise import Noise
from stockade.core.threats import L0, L1, L2, Linf, threat_named, unit


@st.composite
def cases(draw):
    """A threat, 8-bit images with many pixels at 0 and 1, and points anywhere from very near to very far."""
    kind = draw(st.sampled_from([Linf, L2, L1, L0]))
    eps = draw(st.sampled_from([0, 1e-4, 8 / 255, 0.3, 0.99] + ([] if kind is Linf else [3, 12, 1000])))
    shape = 4, draw(st.integers(1, 3)), draw(st.integers(1, 40)), draw(st.integers(1, 40))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    clean = torch.randint(-60, 316, shape, generator=generator).clamp(0, 255) / 255
    offsets = torch.randn(shape, generator=generator) * draw(st.sampled_from([1e-6, 1e-3, 0.1, 1, 1000]))
    return kind(eps), clean, clean + (offsets.sign() if draw(st.booleans()) else offsets)


@given(cases())
def test_projection_keeps_budget_and_range_and_is_idempotent(case):
    threat, clean, points = case
    projected = threat.project(clean, points)
    assert 0 <= projected.min() <= projected.max() <= 1
    assert threat.contains(clean, projected).all()
    assert torch.allclose(threat.project(clean, projected), projected, atol=1e-5, rtol=0)
    if threat.eps == 0:
        assert torch.equal(projected, clean)


@given(cases())
def test_projection_of_an_image_ignores_its_batch(case):
    threat, clean, points = case
    assert torch.allclose(threat.project(clean, points)[:1], threat.project(clean[:1], points[:1]), atol=1e-6, rtol=0)


@given(cases())
def test_random_points_and_8_bit_images_stay_within_budget(case):
    threat, clean, points = case
    assert threat.contains(clean, threat.random_point(clean, Noise.seeded(0, torch.arange(4)))).all()
    rounded = threat.round_to_8_bits(clean, threat.project(clean, points))
    assert torch.equal(rounded, (rounded * 255).round() / 255)
    assert threat.contains(clean, rounded).all()


@given(cases())
def test_l1_projection_is_the_nearest_point(case):
    _, clean, points = case
    offsets = (points - clean).flatten(1).double()
    room = torch.where(offsets > 0, 1 - clean.flatten(1), clean.flatten(1))
    low, high = torch.zeros(4, 1).double(), offsets.abs().amax(1, keepdim=True)
    for _ in range(60):
        cut = (low + high) / 2
        sizes = torch.minimum((offsets.abs() - cut).clamp_min(0), room)
        fits = sizes.sum(1, keepdim=True) <= 2
        low, high = torch.where(fits, low, cut), torch.where(fits, cut, high)
    found = (L1(2).project(clean, points) - clean).flatten(1).double()
    assert torch.allclose(found, sizes * offsets.sign(), atol=1e-4 + 2e-6 * offsets.abs().max().item())


def test_l1_projection_by_hand():
    clean = torch.full((1, 1, 1, 2), 0.5)
    assert (L1(0.4).project(clean, clean + torch.tensor([0.4, -0.2])) - clean).flatten().tolist() == pytest.approx(
        [0.3, -0.1], abs=1e-6
    )


def test_the_budget_check_allows_rounding_and_nothing_more():
    clean = (torch.arange(248) / 255).view(-1, 1, 1, 1)
    assert Linf(8 / 255).contains(clean, (torch.arange(8, 256) / 255).view_as(clean)).all()
    assert not Linf(8 / 255).contains(clean, clean + 8 / 255 + 1e-6).any()
    assert not Linf(0.5).contains(clean[:1], clean[:1] - 1e-9).any()
    assert not L2().contains(clean, clean * torch.nan).any()


def test_directions_survive_faint_and_zero_gradients():
    gradient = torch.tensor([[3e-30, -4e-30], [0, 0]])
    assert unit(gradient, 2).flatten().tolist() == pytest.approx([0.6, -0.8, 0, 0])


def test_eps_is_read_as_written_and_never_rescaled():
    assert Linf("8/255") == Linf(8 / 255) != L2(8 / 255)
    assert str(threat_named("Linf", " 8 / 255 ")) == "Linf 8/255"
    assert L2(8).eps == L1(8).eps == 8
    with pytest.raises(InputError, match="write 8/255"):
        Linf(8)


@pytest.mark.parametrize("eps", [-0.1, float("nan"), "eight", "1/0", ""])
def test_bad_eps(eps):
    with pytest.raises(InputError):
        L2(eps)
