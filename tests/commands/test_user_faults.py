"""Models and data as users really have them, through the public functions."""

import collections
import copy
import random
import warnings

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn
from toys import Calls, exactly_robust, labelled_by, linear, linear_task, needs_torchscript, small_cnn

import stockade
from stockade import L1, L2, InputError, Linf
from stockade.core.borrowing import choose_device

THREAT = Linf(5 / 255)


@pytest.mark.parametrize(
    "head",
    [lambda z: z[:, 1] - z[:, 0], lambda z: z[:, 1:] - z[:, :1], lambda z: ((z[:, 1:] - z[:, :1]) * 50).sigmoid()],
)
def test_a_single_output_is_two_classes(head):
    model, *data = linear_task(classes=2)
    report = stockade.audit(Calls(model, lambda net, x: head(net(x))), data, THREAT)
    assert (report.clean_correct, report.robust_correct) == (96, exactly_robust(model, *data, THREAT))
    assert any("single output" in check["detail"] for check in report.checks)


def test_two_columns_from_one_saturated_sigmoid():
    model, *data = linear_task(classes=2)

    def both(net, x):
        chance = (500 * net(x).diff()).sigmoid()
        return torch.cat([1 - chance, chance], 1)

    report = stockade.audit(Calls(model, both), data, L2(0.15))
    assert (report.robust_correct, report.warnings) == (exactly_robust(model, *data, L2(0.15)), [])


def test_a_single_output_that_could_be_either_needs_a_word():
    model, *data = linear_task(classes=2)
    by_hand = Calls(model, lambda net, x: 1 / (1 + (net(x)[:, 0] - net(x)[:, 1]).div(4).exp()))
    with pytest.raises(InputError, match="--outputs sigmoid"):
        stockade.audit(by_hand, data, THREAT)
    report = stockade.audit(by_hand, data, THREAT, outputs="sigmoid")
    assert (report.clean_correct, report.robust_correct) == (96, exactly_robust(model, *data, THREAT))


def test_the_guess_about_outputs_can_be_overridden():
    model, *data = linear_task()
    squashed = Calls(model, lambda net, x: net(x).softmax(1))
    assert stockade.audit(squashed, data, Linf(0)).settings["outputs"] == "softmax"
    assert stockade.audit(squashed, data, Linf(0), outputs="logits").settings["outputs"] == "logits"
    with pytest.raises(InputError, match="not from a softmax"):
        stockade.audit(model, data, THREAT, outputs="softmax")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z, x: (z,),
        lambda z, x: (x, z, None),
        lambda z, x: {"logits": z, "features": x.flatten(1)},
        lambda z, x: collections.namedtuple("Outputs", "aux logits")(-z, z),
        lambda z, x: z[:, :, None, None],
    ],
)
def test_wrapped_outputs(wrap):
    model, *data = linear_task()
    report = stockade.audit(Calls(model, lambda net, x: wrap(net(x), x)), data, THREAT)
    assert report.robust_correct == exactly_robust(model, *data, THREAT)


def test_ambiguous_outputs_need_a_choice():
    model, *data = linear_task()
    both = Calls(model, lambda net, x: (x.flatten(1), net(x)))
    with pytest.raises(InputError, match=r"--logits from: 0 .*, 1 "):
        stockade.audit(both, data, THREAT)
    assert stockade.audit(both, data, THREAT, logits=1).clean_correct == 96


class Restless(nn.Module):
    """Counts its calls in a buffer, draws from every generator, and can be made to fail late."""

    def __init__(self, fail_after):
        super().__init__()
        self.network, self.dropout, self.fail_after = small_cnn(), nn.Dropout(0.9), fail_after
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        if self.calls > self.fail_after:
            raise RuntimeError("late failure")
        return self.dropout(self.network(x)) + 0 * (torch.rand(()) + np.random.rand() + random.random())


def snapshot(model, pixels):
    return (
        [(layer.training, len(layer._forward_hooks), "forward" in vars(layer)) for layer in model.modules()],
        [(weight.requires_grad, weight.grad is None, weight.dtype, weight.stride()) for weight in model.parameters()],
        [value.tolist() for value in (*model.state_dict().values(), pixels, torch.get_rng_state())],
        (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2], torch.is_grad_enabled()),
        (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.allow_tf32, pixels.requires_grad),
    )


@pytest.mark.parametrize("fail_after", [1e9, 48])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nothing_of_the_callers_is_changed(fail_after, dtype):
    model, (pixels, labels) = Restless(fail_after).train().to(dtype), labelled_by(small_cnn())
    model.network[1].eval()
    model.network[0].weight.requires_grad_(False)
    before = snapshot(model, pixels)
    if fail_after < 1e9:
        with pytest.raises(RuntimeError, match="late failure"):  # an error is never a robust image
            stockade.audit(model, (pixels, labels), Linf(1 / 255))
    else:
        assert stockade.audit(model, (pixels, labels), Linf(1 / 255)).clean_correct == len(labels)
    assert snapshot(model, pixels) == before


def test_a_layer_that_acts_on_a_change_of_mode_is_told_of_both():
    class Merging(nn.Sequential):
        def train(self, mode=True):
            self.modes = [*getattr(self, "modes", []), mode]
            return super().train(mode)

    model, *data = linear_task()
    stockade.audit(merging := Merging(model), data, Linf(0))
    assert (merging.modes, merging.training, model.training) == ([False, True], True, False)


def with_cudnn_off(net, x):
    with torch.backends.cudnn.flags(enabled=False):
        return net(x)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model, x: Calls(model, with_cudnn_off),
        lambda model, x: Calls(model, lambda net, x: net(x).squeeze().log_softmax(1)),
        # Frozen weights are constants, which cannot be moved afterwards.
        pytest.param(
            lambda model, x: torch.jit.freeze(torch.jit.script(copy.deepcopy(model).to(choose_device(None)))),
            marks=needs_torchscript,
        ),
        lambda model, x: torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}]).module(),
        lambda model, x: nn.Sequential(nn.Flatten(), nn.utils.weight_norm(copy.deepcopy(model[1]))).double(),
    ],
)
def test_unusual_modules(wrap):
    model, *data = linear_task()
    assert stockade.audit(wrap(model, data[0]), data, THREAT, batch_size=5).robust_correct == exactly_robust(
        model, *data, THREAT
    )


def test_numpy_numbers_are_numbers(tmp_path):
    model, *data = linear_task()
    whole = {name: np.int64(9) for name in ("seed", "batch_size", "limit")}
    report = stockade.audit(
        model, data, Linf(np.float32(0.01)), minutes=np.float32(9), min_robust=np.float32(0), out=tmp_path, **whole
    )
    assert (report.images, report.passed) == (9, True)


def test_passes_are_counted_as_a_hook_would():
    model, *data = linear_task()
    sizes = []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    assert stockade.audit(model, data, THREAT).forward_passes == sum(sizes)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_stock_torchvision_models_with_in_place_layers(name):
    torch.manual_seed(0)
    model = torchvision.models.get_model(name, num_classes=4)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    model(torch.rand(16, 3, 32, 40))
    data = labelled_by(model.eval(), count=3, shape=(3, 32, 40))
    report = stockade.audit(model, data, Linf(8 / 255))
    assert (report.clean_correct, report.robust_correct) == (3, 0)
    assert not any(layer._forward_hooks for layer in model.modules())


@pytest.mark.parametrize(("scale", "shift"), [(255, 0), (4, -2)])
def test_pixels_out_of_range_are_refused(scale, shift):
    model, pixels, labels = linear_task()
    with pytest.raises(InputError, match=r"\[0, 1\]"):
        stockade.audit(model, (pixels * scale + shift, labels), THREAT)


def test_mean_and_std_apply_inside_and_chance_accuracy_warns():
    model, *data = linear_task()
    normalised = Calls(
        model, lambda net, x: net(x / 4 + 0.5) + 100 * (x.amin((1, 2, 3)) > -1)[:, None] * torch.eye(10)[0].to(x)
    )
    report = stockade.audit(normalised, data, THREAT, mean=0.5, std=0.25)
    assert (report.robust_correct, report.warnings) == (exactly_robust(model, *data, THREAT), [])
    with pytest.warns(stockade.StockadeWarning, match="--mean and --std"):
        assert stockade.audit(normalised, data, Linf(0)).warnings


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("threat", [Linf(0.002), L2(0.01), L1(0.02)], ids=str)
def test_tiny_sets_and_a_last_batch_of_one(count, threat):
    model = Calls(small_cnn(channels=1), lambda net, x: net(x).squeeze())
    data = labelled_by(model.network, count, shape=(1, 7, 11))
    report = stockade.audit(model, data, threat, batch_size=4)
    assert report.images == report.clean_correct == count


@pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")
def test_no_correct_image(tmp_path):
    model, pixels, labels = linear_task(count=5)
    report = stockade.audit(model, (pixels, (labels + 1) % 10), THREAT, out=tmp_path, png=True)
    assert (report.clean_correct, report.robust_correct, report.misclassified) == (0, 0, [0, 1, 2, 3, 4])
    assert np.load(tmp_path / "adversarial.npz")["images"].shape == (0, 6, 5, 3)


@pytest.mark.parametrize("threat", [Linf(0.01), L2(0.1), L1(0.4)], ids=str)
def test_verdicts_do_not_depend_on_the_batch_size(threat):
    model = small_cnn()
    data = labelled_by(model, count=24)
    one, other = (stockade.audit(model, data, threat, batch_size=size, seed=3) for size in (5, 64))
    assert 0 < one.robust_correct < 24
    assert one.adversarial_indices.tolist() == other.adversarial_indices.tolist()


def test_one_seed_gives_one_result_and_sampling_keeps_the_indices():
    model = small_cnn()
    data = labelled_by(model)
    whole, again, part, reseeded = (
        stockade.attack(model, data, Linf(0.05), method="pgd", **options)
        for options in ({}, {}, {"limit": 9}, {"seed": 1})
    )
    assert torch.equal(whole.adversarial_images, again.adversarial_images)
    assert not torch.equal(whole.adversarial_images[:5], reseeded.adversarial_images[:5])
    shared = torch.isin(whole.adversarial_indices, part.adversarial_indices)
    assert torch.allclose(whole.adversarial_images[shared], part.adversarial_images)


def test_eps_0_changes_nothing():
    model, *data = linear_task()
    for report in (stockade.audit(model, data, Linf(0)), stockade.attack(model, data, L2(0), method="pgd")):
        assert (report.robust_correct, len(report.adversarial_images)) == (96, 0)


@pytest.mark.parametrize("cheat", [lambda x: 1 - x, lambda x: x - 0.01, lambda x: x * torch.nan])
def test_the_judge_trusts_no_attack(cheat):
    class Cheat:
        def perturb(self, model, problem):
            return cheat(problem.clean)

    model = linear([[0, 0, 0, 0], [-1, -1, -1, -1]], [0, -0.01])
    data = torch.zeros(3, 1, 2, 2), torch.zeros(3).long()
    assert stockade.attack(model, data, Linf(0.1), method=Cheat()).robust_correct == 3


@pytest.mark.parametrize("threat", [Linf(5.9 / 255), L2(0.15), L1(0.5)], ids=str)
def test_saved_pngs_are_within_budget_and_still_work(threat, tmp_path):
    model, pixels, labels = linear_task(count=200)
    report = stockade.audit(model, (pixels, labels), threat, out=tmp_path, png=True)
    files = list((tmp_path / "adversarial-png").iterdir())
    assert 0 < len(files) == report.broken_in_8_bits < len(report.adversarial_indices) + (threat.norm == "l1")
    rows = [int(file.stem) for file in files]
    saved = torch.tensor(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2) / 255
    assert threat.contains(pixels[rows], saved).all()
    assert (model(saved).argmax(1) != labels[rows]).all()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_do_not_matter(context):
    model, *data = linear_task()
    expected = exactly_robust(model, *data, THREAT)
    with context():
        report = stockade.audit(copy.deepcopy(model), [tensor.clone() for tensor in data], THREAT)
    assert report.robust_correct == expected
    assert not any(check["found"] for check in report.checks)


def test_an_answer_of_nan_under_attack_is_not_robust():
    model, pixels, labels = linear_task(count=8)
    brittle = Calls(
        model,
        lambda net, x: net(x) + ((x * 255).round() - x * 255).abs().amax((1, 2, 3))[:, None].neg().add(0.1).sqrt(),
    )
    assert stockade.audit(brittle, (pixels, labels), Linf(0.5 / 255)).robust_correct == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda net, x: net(x) * torch.nan, "returns NaN"),
        (lambda net, x: net(x[:, :, :3]), "failed on images of 3 x 6 x 5"),
        (lambda net, x: net(x).argmax(1), "one row of class scores"),
        (lambda net, x: x, "one row of class scores"),
        (lambda net, x: "cat", "without class scores"),
        (lambda net, x: net(x).softmax(0), "rest of its batch"),
    ],
)
def test_unusable_models_are_refused(function, message):
    model, *data = linear_task()
    with pytest.raises(InputError, match=message):
        stockade.audit(Calls(model, function), data, THREAT)


def test_a_plain_attack_says_when_it_was_misled():
    model, *data = linear_task()
    rounded = Calls(model, lambda net, x: net((x * 255).round() / 255))
    with pytest.warns(stockade.StockadeWarning, match="--with bpda"):
        assert stockade.attack(rounded, data, THREAT, method="bim").robust_correct == 96
    with warnings.catch_warnings(action="error"):
        assert stockade.attack(rounded, data, THREAT, method="bim", addons=["bpda"]).robust_correct < 80
    with pytest.warns(stockade.StockadeWarning, match="--with eot"):
        stockade.attack(Calls(model, lambda net, x: net(x + torch.rand(()) / 50)), data, THREAT, method="fgsm")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("threat", [THREAT, L2(0.15), L1(0.5)], ids=str)
def test_cuda_gives_the_exact_answer_and_leaves_the_model_where_it_was(threat):
    model, *data = linear_task()
    report = stockade.audit(model, data, threat, device="cuda")
    assert report.robust_correct == exactly_robust(model, *data, threat)
    assert model[1].weight.is_cpu
