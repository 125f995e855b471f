"""Purifiers against figures worked by hand, or against a plain implementation."""

import io
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from guarding import context_of, image
from PIL import Image
from scipy import ndimage
from torch import nn
from toys import linear, small_cnn

from stockade.commands.demonstration import SAMPLE
from stockade.core.guarded import State
from stockade.core.model import Model
from stockade.guards.denoisers import ComDefend
from stockade.guards.filters import BitDepth, MedianSmoothing, NonLocalMeans, WaveletDenoise
from stockade.guards.gans import DefenseGan
from stockade.guards.jpeg import Jpeg, tables
from stockade.guards.map_guided import CiiDefence, PixelDeflection, inpainted
from stockade.guards.model_changes import RandomEnsemble, StochasticActivationPruning, Thermometer, thermometer_bits
from stockade.guards.networks import NoiseRemover
from stockade.guards.pixel_defend import PixelCnn, PixelDefend
from stockade.guards.random_transforms import CropRescale, RandomResizePad, TvMinimisation

PIXELS = torch.randint(256, (4, 3, 9, 11), generator=torch.Generator().manual_seed(0)) / 255


def purified(method, pixels, **details):
    return method.purify(pixels, context_of(**details))


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_is_what_a_real_codec_gives(channels):
    with np.load(SAMPLE / "test.npz") as file:
        grey = torch.from_numpy(file["images"][:3].reshape(3, 28, 28))
    levels = F.pad(grey[:channels], (2, 2, 2, 2)).permute(1, 2, 0).squeeze(2).numpy()
    pixels = torch.from_numpy(levels).view(32, 32, -1).permute(2, 0, 1)[None] / 255
    for quality in (25, 75):
        Image.fromarray(levels).save(file := io.BytesIO(), "jpeg", quality=quality)
        expected = torch.tensor(np.array(Image.open(file))).view(32, 32, -1).permute(2, 0, 1) / 255
        assert torch.allclose(Jpeg(quality=quality).coded(pixels)[0], expected)
        assert (purified(Jpeg(quality=quality), pixels) - expected).abs().mean() < (pixels - expected).abs().mean() / 5
    assert (tables(50)[0, 0], tables(75)[0, 0]) == (16, 8)
    for side in (21, 199):
        flat = torch.full((3, channels, 28, side), 128 / 255, requires_grad=True)
        assert torch.equal(purified(Jpeg(), flat), flat)


def test_bit_depth_rounds_to_the_nearest():
    assert purified(BitDepth(), image([[0.4, 0.6]])).flatten().tolist() == [0, 1]
    assert purified(BitDepth(bits=3), image([[0.4]])).item() == pytest.approx(3 / 7)
    assert torch.equal(purified(BitDepth(bits=8), PIXELS), PIXELS)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_the_median_is_scipys(size):
    expected = ndimage.median_filter(PIXELS.numpy(), (1, 1, size, size), mode="reflect")
    assert np.array_equal(purified(MedianSmoothing(size=size), PIXELS).numpy(), expected)


def test_non_local_means_equals_its_definition():
    padded = torch.from_numpy(np.pad(PIXELS[0].numpy(), ((0, 0), (3, 3), (3, 3)), "symmetric"))
    patches = [padded[:, top : top + 3, left : left + 3] for top, left in itertools.product(range(5), repeat=2)]
    weights = torch.stack([(-(patch - patches[12]).square().mean() / 0.3**2).exp() for patch in patches])
    expected = weights @ torch.stack([patch[:, 1, 1] for patch in patches]) / weights.sum()
    assert torch.allclose(purified(NonLocalMeans(search=5, strength=0.3 * 255), PIXELS)[0, :, 0, 0], expected)


def test_wavelet_denoising_shrinks_details_by_the_bayes_threshold():
    swing = 0.0041**0.5  # the one detail coefficient, whose threshold is then 0.032
    pixels = 0.5 + image([[1, -1], [1, -1]]) * swing / 2
    assert torch.allclose(purified(WaveletDenoise(), pixels) - 0.5, (pixels - 0.5) * (swing - 0.032) / swing, atol=1e-6)
    large = F.interpolate(PIXELS, (33, 35))
    assert torch.allclose(purified(WaveletDenoise(sigma=1e-5), large), large, atol=1e-5)


def test_thermometer_bits_and_a_widened_network_that_starts_as_the_model():
    pixels = image([[0.66, 0, 1]]).requires_grad_()
    bits = thermometer_bits(pixels, 10)
    assert bits[0, 0, :, 0].T.tolist() == [[1] * 6 + [0] * 4, [0] * 10, [1] * 10]
    assert torch.autograd.grad(bits.sum(), pixels)[0][0, 0, 0, 0] == 10
    model = Model(small_cnn())
    assert torch.allclose(Thermometer().network({}, model)(PIXELS), model((PIXELS * 16).floor() / 16), atol=1e-5)


def test_deflection_copies_near_pixels_and_spares_what_the_map_marks():
    pixels = torch.arange(256.0).view(1, 1, 16, 16).repeat(50, 1, 1, 1)
    guide = (torch.arange(16) < 8).float().expand(50, 1, 16, 16)
    moved = PixelDeflection(tries=1, reach=2).deflected(pixels, guide, context_of())
    assert torch.equal(moved[..., :8], pixels[..., :8])
    assert 10 < (moved != pixels).sum() <= 50
    assert max((moved // 16 - pixels // 16).abs().max(), (moved % 16 - pixels % 16).abs().max()) == 2


def test_resize_and_pad_gives_each_image_one_square_of_its_own():
    canvases = RandomResizePad().padded(torch.ones(300, 1, 32, 32), context_of())[:, 0].round()
    sides, tops = canvases.sum(1).amax(1), canvases.amax(2).argmax(1)
    assert canvases.shape[1:] == (35, 35)
    assert torch.equal(canvases.sum((1, 2)), sides**2)
    assert set(zip(sides.tolist(), tops.tolist(), strict=True)) == {(s, t) for s in (32, 33, 34) for t in range(36 - s)}


def test_crops_average_probabilities():
    model, copies = small_cnn(), PIXELS[:1].repeat(200, 1, 1, 1)
    whole = CropRescale(side=1).classify(PIXELS, context_of(model))
    assert torch.allclose(whole, model(PIXELS).log_softmax(1), atol=1e-5)
    one, many = (CropRescale(crops=crops).classify(copies, context_of(model)).exp() for crops in (1, 10))
    assert torch.allclose(one.mean(0), many.mean(0), atol=0.03)
    assert 5 < one.var(0).sum() / many.var(0).sum() < 20


def test_total_variation_is_minimised_and_dropped_pixels_are_filled():
    pair = image([[0, 1]])
    assert purified(TvMinimisation(keep=1, weight=0.2), pair).flatten().tolist() == pytest.approx([0.1, 0.9], abs=1e-4)
    assert torch.allclose(purified(TvMinimisation(keep=1, weight=0), PIXELS), PIXELS, atol=1e-5)
    assert TvMinimisation().solved(pair, image([[1, 0]]), 300).max() < 0.01


def test_an_ensemble_picks_a_member_for_each_image():
    first, second = linear([[0], [0]], [1, 0]), linear([[1], [1]], [0, 1])
    pixels, state = torch.rand(2000, 1, 1, 1), State(net=nn.ModuleList([second]))
    logits = RandomEnsemble(members=2).classify(pixels, context_of(first, state))
    picked = logits.argmax(1) == 1
    assert picked.float().mean().item() == pytest.approx(0.5, abs=0.05)
    assert torch.equal(logits[picked], second(pixels)[picked])


def test_pruning_keeps_large_units_more_often_and_is_unbiased():
    units = torch.tensor([[1.0, 3]]).repeat(20_000, 1)
    pruned = StochasticActivationPruning().pruned(units, context_of())
    assert (pruned > 0).float().mean(0).tolist() == pytest.approx([0.4375, 0.9375], abs=0.015)
    assert pruned.amax(0).tolist() == pytest.approx([2.286, 3.2], abs=1e-3)
    model = small_cnn()
    usual, huge = (StochasticActivationPruning(draws=r).classify(PIXELS, context_of(model)) for r in (1, 1e9))
    assert torch.allclose(huge, model(PIXELS), atol=1e-4)
    assert not torch.allclose(usual, huge, atol=0.01)


def test_an_untrained_hgd_changes_nothing_and_comdefends_code_is_binary():
    assert torch.equal(NoiseRemover(3)(PIXELS), PIXELS)
    state = State(net=ComDefend().network({"shape": [3]}, None))
    code = ComDefend().code(PIXELS, context_of(state=state))
    assert (code.shape, code.unique().tolist()) == ((4, 12, 9, 11), [0, 1])


def test_defense_gan_projects_on_the_generators_range():
    basis = torch.linalg.qr(torch.randn(64, 4, generator=torch.Generator().manual_seed(0))).Q
    generator = nn.Sequential(linear(F.pad(basis, (0, 124)), [0.5] * 64), nn.Unflatten(1, (1, 8, 8)))
    pixels = PIXELS[:, :1, :8, :8]
    with torch.inference_mode():
        found = purified(DefenseGan(restarts=2), pixels, state=State(net=generator))
    assert torch.allclose(found.flatten(1), 0.5 + (pixels.flatten(1) - 0.5) @ basis @ basis.T, atol=1e-3)


@torch.no_grad()
def test_pixel_defend_equals_one_pass_for_each_pixel():
    torch.manual_seed(0)
    net, expected = PixelCnn(3, 16), PIXELS.clone()
    for weight in net.parameters():
        weight.mul_(3)  # so that the earlier pixels decide
    for row, column in itertools.product(range(9), range(11)):
        barred = (torch.arange(16) / 15 - PIXELS[:, :, row, column, None]).abs() > 40 / 255 + 1e-6
        expected[:, :, row, column] = net(expected)[:, row, column].masked_fill(barred, -torch.inf).argmax(2) / 15
    assert torch.equal(purified(PixelDefend(reach=40), PIXELS, state=State(net=net)), expected)


def test_inpainting_covers_the_peaks_and_restores_a_ramp():
    maps = torch.zeros(1, 2, 9, 9)
    maps[0, 0, 4, 4], maps[0, 0, 4, 5], maps[0, 0, 1, 1], maps[0, 1, 4, 4] = 1, 0.9, 0.5, 1
    assert CiiDefence(peaks=2).holes(maps[:, :1]).sum() == 18
    holes, ramp = CiiDefence().holes(maps), (torch.arange(9.0) / 9).expand(1, 3, 9, 9)
    assert holes[0, 0, 3:6, 3:6].all()
    assert torch.allclose(inpainted(ramp.masked_fill(holes, 1), holes), ramp, atol=1e-3)
    assert torch.equal(inpainted(ramp, holes & False), ramp)
