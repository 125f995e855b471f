from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from lessons import CPU, batch_of, course_of, learner_of, noise_images, same, shaded_images, toy, weights_of
from torch import nn
from toys import Calls, linear, small_cnn

from stockade import Linf
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.training import diffusion
from stockade.training.addons.extra_data import SelfTraining
from stockade.training.addons.mixing import CutMix, Cutout, LabelSmoothing, Mixup
from stockade.training.addons.parseval import Parseval
from stockade.training.addons.penalties import Contractive, LipschitzPenalty
from stockade.training.addons.weights import Awp, WeightAveraging
from stockade.training.edits import apply_edit
from stockade.training.feed import Feed
from stockade.training.loop import fit
from stockade.training.objectives.many_steps import PgdAt
from stockade.training.optimisers import orthogonalised
from stockade.training.recipe import Recipe


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def transformed(addon, pixels, labels):
    batch = batch_of(pixels, labels, Linf(0))
    return addon.transform(learner_of(small_cnn(), batch), batch)


def trained(*addons, model=None, objective=None):
    model = model or small_cnn()
    fit(model, course_of(noise_images(), objective, addons=addons, batch_size=8, threat=Linf(0.03)))
    return weights_of(model)


def test_cutout_fills_one_square_with_the_mean_colour():
    pixels, labels = shaded_images(200, classes=2)
    before = pixels.clone()
    result = transformed(Cutout(), pixels, labels).clean
    changed = result != pixels
    assert torch.equal(pixels, before)
    assert (changed == changed[:, :1]).all()
    mask = changed[:, 0]
    assert torch.equal(mask, mask.any(2, keepdim=True) & mask.any(1, keepdim=True))
    assert (mask.sum((1, 2)).min(), mask.sum((1, 2)).max()) == (4, 16)
    assert len(mask.unique(dim=0)) > 50
    assert torch.allclose(result.movedim(1, -1)[mask], pixels.mean((0, 2, 3)), atol=1e-5)
    assert torch.equal(transformed(Cutout(side=0), pixels, labels).clean, pixels)


@pytest.mark.parametrize("addon", [CutMix(), Mixup()], ids=repr)
def test_labels_are_mixed_exactly_as_the_images_are(addon):
    labels = torch.arange(100) % 2
    batch = transformed(addon, labels.float().view(-1, 1, 1, 1).expand(-1, 3, 8, 12), labels)
    share = batch.mixed[:, 1]
    assert torch.allclose(batch.clean.mean((1, 2, 3)), share, atol=1e-6)
    assert ((share > 0) & (share < 1)).sum() > 30
    assert torch.equal(batch.labels, (share > 0.5).long())
    assert (len(batch.clean.unique()) == 2) == isinstance(addon, CutMix)
    logits = torch.randn(100, 2)
    expected = -(share * logits.log_softmax(1)[:, 1] + (1 - share) * logits.log_softmax(1)[:, 0])
    assert torch.allclose(batch.cross_entropy(logits), expected, atol=1e-6)
    assert torch.allclose(batch.attack_loss(logits), expected, atol=1e-6)


def test_label_smoothing_changes_the_score_and_not_the_attack():
    model, batch = toy()
    assert learner_of(model, batch, None, LabelSmoothing()).step(batch) == pytest.approx(0.533015, abs=1e-6)
    assert replace(batch, smoothing=0.1).attack_loss(model(batch.clean)).item() == pytest.approx(0.513015, abs=1e-6)


def test_the_average_follows_the_weights_and_never_touches_them():
    model, batch = toy()
    addon = WeightAveraging(decay=0.9, warm_up=False)
    learner = learner_of(model, batch, None, addon)
    addon.transform(learner, batch)
    model[1].bias.data[0] = 1
    for _ in range(5):
        learner.updates += 1
        addon.after_update(learner)
    assert (learner.result()["1.bias"][0].item(), model[1].bias[0].item()) == pytest.approx((1 - 0.9**5, 1))
    plain, averaged = trained(), trained(WeightAveraging())
    assert same(trained(WeightAveraging(decay=0)), plain)
    for name in ("0.weight", "1.running_mean"):
        assert not torch.equal(averaged[name], plain[name])
        assert not torch.equal(averaged[name], small_cnn().state_dict()[name])


def test_awp_scores_at_worse_weights_and_takes_them_back():
    model, batch = small_cnn(), batch_of(*noise_images(), Linf(0))
    learner, before = learner_of(model, batch, None, Awp()), model[0].weight.clone()
    moves = Awp().moves(learner, lambda: learner.score(batch, batch.clean))
    assert [(move.norm() / weight.norm()).item() for weight, move in moves] == pytest.approx([0.01] * 3)
    assert learner.step(batch) > learner_of(small_cnn(), batch).step(batch) + 0.01
    assert torch.allclose(model[0].weight, before, atol=1e-7)


def test_awp_at_zero_is_the_base_method_with_its_batch_statistics_and_dropout():
    def model():
        network = nn.Sequential(small_cnn(), nn.Dropout(0.2))
        network[0][1].momentum = 0.1
        return network

    base = trained(model=model(), objective=PgdAt(steps=2))
    assert same(trained(Awp(gamma=0), model=model(), objective=PgdAt(steps=2)), base)
    assert not same(trained(Awp(), model=model(), objective=PgdAt(steps=2)), base)


def penalty(addon, model, pixels, rounds=1):
    batch = batch_of(pixels, torch.zeros(len(pixels), dtype=torch.long), Linf(0))
    learner = learner_of(model, batch)
    return [addon.penalty(learner, batch) for _ in range(rounds)][-1]


def test_the_lipschitz_penalty_finds_the_norm_of_the_whole_convolution():
    addon, convolution = LipschitzPenalty(weight=1), nn.Conv2d(1, 1, 3, padding=1)
    assert penalty(addon, linear([[3, 0], [0, 1]], [5, 5]), torch.rand(2, 1, 1, 2), 20).item() == pytest.approx(9)
    nn.init.ones_(convolution.weight)
    found = penalty(addon, nn.Sequential(convolution, nn.Flatten()), torch.rand(2, 1, 32, 32), 1500)
    assert found.sqrt().item() == pytest.approx(8.946, abs=0.002)


def test_the_contractive_penalty_is_the_frobenius_norm_of_each_stage():
    assert penalty(
        Contractive(weight=1), linear([[3, 0], [0, 1]], [0, 0]), torch.rand(3, 1, 1, 2)
    ).item() == pytest.approx(10)
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))
    model = Calls(model, lambda network, pixels: network(pixels.flatten(1)))
    first, second = (layer.weight for layer in model.network)
    found = penalty(Contractive(weight=1), model, torch.rand(20_000, 1, 2, 2))
    assert found.item() == pytest.approx((first.square().sum() + second.square().sum()).item(), rel=0.02)
    assert torch.allclose(torch.autograd.grad(found, first)[0], 2 * first, atol=0.03)
    whole = penalty(Contractive(weight=1, whole=True), model, torch.rand(20_000, 1, 2, 2))
    assert whole.item() == pytest.approx((second @ first).square().sum().item(), rel=0.03)


def test_parseval_pulls_hidden_layers_to_orthogonal_and_spares_them_decay():
    assert Parseval(beta=0.1).retracted(torch.diag(torch.tensor([2, 0.5]))).diag().tolist() == pytest.approx(
        [1.4, 0.5375]
    )
    model, batch = small_cnn(), batch_of(*noise_images(), Linf(0))
    learner, head = learner_of(model, batch, None, Parseval(beta=0.3)), model[-1].weight.clone()
    for _ in range(20):
        learner.settle()
    for layer in (model[0], model[3]):
        assert torch.allclose(layer.weight.flatten(1) @ layer.weight.flatten(1).T, torch.eye(8), atol=1e-4)
    assert torch.equal(model[-1].weight, head)
    assert [len(group["params"]) for group in learner.optimiser.param_groups] == [8, 2]


def test_full_parseval_scales_convolutions_and_makes_sums_convex():
    convolution, pixels = nn.Conv2d(2, 2, 3, padding=1), torch.rand(2, 2, 4, 4)
    model = Model(Calls(convolution, lambda layer, x: layer(x).add_(x).mean((2, 3))))
    apply_edit(Parseval(full=True), model, pixels)
    model.edits[0].shares.data.fill_(0.25)
    assert torch.allclose(model(pixels), (0.25 * convolution(pixels) / 3 + 0.75 * pixels).mean((2, 3)), atol=1e-6)


@pytest.mark.parametrize("extras", [3, 500])
def test_every_batch_has_the_stated_share_of_extra_images(extras):
    extra = Images.of(torch.ones(extras, 1, 2, 2), torch.ones(extras, dtype=torch.long))
    data = torch.zeros(50, 1, 2, 2), torch.zeros(50, dtype=torch.long)
    course = course_of(data, batch_size=10, epochs=3, extra=extra, extra_share=0.7)
    batches = [Feed(course)[number] for number in range(course.batches)]
    assert len(batches) == 15
    for batch in batches:
        assert (len(batch), batch.labels.sum(), batch.clean.sum()) == (10, 7, 28)
        assert torch.equal(batch.positions >= 50, batch.labels == 1)
    assert len(torch.cat([batch.positions[batch.labels == 0] for batch in batches]).unique()) == 45


def test_self_training_labels_extra_images_with_a_separate_model():
    (pixels, labels), model = shaded_images(300), Model(small_cnn(classes=3))
    before = weights_of(model)
    course = course_of(
        (pixels[:150], labels[:150]), epochs=4, batch_size=16, extra=Images.of(pixels[150:], labels[150:] * 0)
    )
    prepared = SelfTraining().prepare(model, course)
    assert torch.equal(prepared.extra.labels, labels[150:])
    assert same(before, weights_of(model))
    assert SelfTraining(per_class=7).prepare(model, course).extra.labels.bincount().tolist() == [7, 7, 7]
    assert Feed(SelfTraining(ratio=0).prepare(model, course)).extra is None


def test_the_sampler_returns_the_image_of_an_exact_predictor():
    assert diffusion.SIGNAL[-1].item() == pytest.approx(4.036e-5, rel=1e-3)
    image = torch.randint(256, (1, 3, 5, 4), dtype=torch.uint8)

    def exact(points, times):
        signal = diffusion.SIGNAL[times].view(-1, 1, 1, 1)
        return (points - signal.sqrt() * (image / 127.5 - 1)) / (1 - signal).sqrt()

    assert (diffusion.generate(exact, 4, (3, 5, 4), 50, CPU) == image).all()


def test_a_generator_trained_on_black_and_white_images_makes_both():
    labels, network = torch.arange(64) % 2, diffusion.UNet(1, 8)
    data = labels.float().view(-1, 1, 1, 1).repeat(1, 1, 4, 4), labels
    recipe = Recipe(epochs=400, optimiser="adam", rate=1e-2, schedule="triangle", weight_decay=0)
    fit(network, course_of(data, diffusion.Denoising(), recipe=recipe))
    brightness = diffusion.generate(network, 100, (1, 4, 4), 20, CPU).float().mean((1, 2, 3))
    assert (brightness < 50).sum() > 20
    assert (brightness > 205).sum() > 20


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_muon_evens_out_the_singular_values_of_a_step(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    evened = left.T @ orthogonalised(left * torch.logspace(0, -1.2, 8) @ right) @ right.T
    assert torch.allclose(evened, evened.diag().diag(), atol=1e-4)
    assert F.relu((evened.diag() - 1).abs() - 0.35).sum() == 0
