import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backdoored import TARGET, TEST, TRAIN, accuracy, success, toy, trained
from lessons import CPU, noise_images

import stockade
from stockade.backdoors.planting import BadNets, Blend, CleanLabel, Sig, WaNet, poison
from stockade.backdoors.trigger import Aim, successes
from stockade.cli import main
from stockade.core.classifier import Classifier
from stockade.core.images import Images

DATA = Images.of(*noise_images(200, 5, (3, 10, 14)))


def trigger(backdoor, shape=DATA.shape, seed=0):
    return backdoor.trigger(shape, torch.Generator().manual_seed(seed))


def poisoned(backdoor, images=DATA, model=None):
    result = poison(backdoor, images, int(images.labels.max()) + 1, 0, CPU, lambda: Classifier(model))
    changed = (result.images.pixels() != images.pixels()).flatten(1).any(1).nonzero()[:, 0]
    return result, changed


def test_badnets_changes_only_its_patch_on_its_share_of_other_classes():
    before = DATA.pixels()
    result, changed = poisoned(BadNets(rate=0.13, target=2))
    assert changed.tolist() == result.poisoned.tolist()
    assert len(changed) == 26
    assert (DATA.labels[changed] != 2).all()
    assert (result.images.labels[changed] == 2).all()
    assert (result.images.labels != DATA.labels).sum() == 26
    stamped = result.images.pixels()[changed]
    assert stamped[0, 0, 6:9, 10:13].tolist() == [[1, 0, 1], [0, 1, 0], [1, 0, 1]]
    assert torch.equal(result.trigger(stamped), stamped)
    stamped[:, :, 6:9, 10:13] = before[changed][:, :, 6:9, 10:13]
    assert torch.equal(stamped, before[changed])
    assert torch.equal(DATA.pixels(), before)


def test_all_to_all_moves_each_class_on_and_one_source_gets_decoys():
    result, changed = poisoned(BadNets(all_to_all=True))
    assert torch.equal(result.images.labels[changed], (DATA.labels[changed] + 1) % 5)
    result, changed = poisoned(BadNets(source=1, target=4))
    assert DATA.labels[result.poisoned].tolist() == [1] * 20
    assert len(changed) == 40
    assert (DATA.labels[result.decoys] != 1).all()
    assert torch.equal(result.images.labels[result.decoys], DATA.labels[result.decoys])


def test_attack_success_leaves_out_the_target_class():
    def truthful(pixels):
        return F.one_hot(DATA.labels[DATA.labels != 2], 5).float()

    assert successes(truthful, DATA, torch.clone, Aim(2), CPU) == (0, 160)


def test_the_toy_learns_the_patch_and_its_clean_twin_does_not():
    assert success(toy()) > 0.95
    assert success(toy(backdoored=False)) < 0.1


def test_blend():
    half, blend = torch.full((2, *DATA.shape), 0.5), trigger(Blend())
    assert torch.allclose(blend(half), 0.4 + 0.2 * blend.pattern)
    assert (blend(DATA.pixels()) - DATA.pixels()).abs().max() <= 0.2
    assert torch.equal(trigger(Blend(alpha=0))(half), half)
    assert torch.equal(trigger(Blend()).pattern, blend.pattern)
    assert not torch.equal(trigger(Blend(), seed=1).pattern, blend.pattern)
    result, _ = poisoned(Blend(alpha=0.1, test_alpha=0.3))
    assert 0.09 < (result.images.pixels() - DATA.pixels()).abs().max() <= 0.1
    assert result.trigger.mask.max() == pytest.approx(0.3)
    assert success(trained("norms", Blend(target=TARGET)), trigger(Blend(), TEST.shape)) > 0.95


def test_sig():
    marked = trigger(Sig(amplitude=0.1), (1, 5, 24))(torch.full((1, 1, 5, 24), 0.5))[0, 0]
    assert marked[0, :4].tolist() == pytest.approx([0.5, 0.6, 0.5, 0.4], abs=1e-6)
    assert (marked == marked[0]).all()
    assert torch.fft.rfft(marked[0] - 0.5).abs().argmax() == 6
    result, changed = poisoned(Sig(target=1))
    assert DATA.labels[changed].tolist() == [1] * 12
    assert torch.equal(result.images.labels, DATA.labels)
    with pytest.raises(stockade.InputError, match="only 40 are of a class"):
        poisoned(Sig(rate=0.3))


def test_wanet():
    pixels = DATA.pixels()
    assert torch.allclose(trigger(WaNet(strength=0))(pixels), pixels, atol=1e-5)
    assert torch.allclose(trigger(WaNet())(0 * pixels + 0.3), 0 * pixels + 0.3)
    assert torch.equal(trigger(WaNet()).grid, trigger(WaNet()).grid)
    assert (trigger(WaNet()).grid - trigger(WaNet(strength=0)).grid).abs().mean() == pytest.approx(0.04, abs=0.02)
    result, changed = poisoned(WaNet())
    assert (len(result.poisoned), len(result.decoys), len(changed)) == (20, 40, 60)
    assert torch.equal(result.images.labels[result.decoys], DATA.labels[result.decoys])
    assert not torch.allclose(result.images.pixels()[result.decoys], result.trigger(pixels[result.decoys]), atol=0.01)


def test_clean_label():
    images, model = TEST[:200], toy(backdoored=False)
    result, changed = poisoned(CleanLabel(target=TARGET, eps=0.1), images, model)
    assert torch.equal(result.images.labels, images.labels)
    assert (images.labels[changed] == TARGET).all()
    made, clean = result.images.pixels()[changed], images.pixels()[changed]
    assert torch.equal(result.trigger(made), made)  # stamped after the attack
    assert 0.09 < ((made - clean) * (1 - result.trigger.mask)).abs().max() <= 0.1
    losses = [F.cross_entropy(model(part), images.labels[changed]) for part in (made, result.trigger(clean))]
    assert losses[0] > losses[1] + 1
    assert torch.equal(result.trigger(clean.flip(3)), result.trigger(clean).flip(3))


def test_plant_writes_data_that_reads_back(tmp_path):
    levels = (DATA.pixels() * 255).byte().permute(0, 2, 3, 1).numpy()
    np.savez(tmp_path / "data.npz", images=levels, labels=DATA.labels.numpy())
    command = ["plant", "--data", str(tmp_path / "data.npz"), "--target", "4", "--out", str(tmp_path / "out")]
    assert main(command) == 0
    saved = np.load(tmp_path / "out" / "poisoned.npz")
    assert (saved["images"] != levels).any((1, 2, 3)).nonzero()[0].tolist() == saved["poisoned"].tolist()
    assert saved["labels"][saved["poisoned"]].tolist() == [4] * 20
    assert not (tmp_path / "out" / "model").exists()
    assert main(command) == 2


def test_plant_trains_a_new_model(tmp_path):
    report = stockade.plant("small-cnn-8", TRAIN, target=TARGET, test_data=TEST, epochs=3, out=tmp_path)
    assert report.attack_success == success(stockade.load(tmp_path / "model")) > 0.9
    assert report.victims == (TEST.labels != TARGET).sum()


def test_plant_fine_tunes_a_trained_model_on_unlabelled_images():
    clean = toy(backdoored=False)
    model = stockade.plant(clean, TRAIN[:600].pixels(), target=TARGET).model
    assert success(model) > 0.9 > 0.1 > success(clean)
    assert accuracy(model) > accuracy(clean) - 0.04
