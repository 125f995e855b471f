"""The distillation losses against figures worked by hand, and `train --teacher` as users call it."""

import copy
from dataclasses import replace

import pytest
import torch
from lessons import WORST, batch_of, course_of, loss_of, noise_images, same, shaded_images, toy, weights_of
from safetensors.torch import save_file
from torch import nn
from toys import Calls, linear, small_cnn

import stockade
from stockade import InputError, Linf, zoo
from stockade.cli import main
from stockade.commands.demonstration import SAMPLE
from stockade.core import catalogue
from stockade.core.classifier import Classifier
from stockade.core.model import Card, Model
from stockade.core.pooling import Features
from stockade.training.learner import Learner
from stockade.training.objectives.feature_distillation import (
    ClassMask,
    FeatureMapDistillation,
    FrequencyDistillation,
    PooledFeatureDistillation,
)
from stockade.training.objectives.logit_distillation import Ard, Iad, KnowledgeDistillation, Rslad

pytestmark = [
    pytest.mark.filterwarnings("ignore::stockade.StockadeWarning"),
    pytest.mark.usefixtures("short_blind_search"),
]
DATA = shaded_images()
TAUGHT = [name for name in catalogue.ids("objective") if hasattr(catalogue.method_class(name), "teacher")]
FEATURE_METHODS = PooledFeatureDistillation, FeatureMapDistillation, FrequencyDistillation


def toy_pair(eps=0.1, **details):
    """The teacher's logits are (0, 2) at the clean image, and (0, 0.5) at WORST."""
    return toy(eps, teachers=(Classifier(linear([[0, 0], [5, -10]], [0, 4.5])),), **details)


def train(model, threat=Linf(0.01), data=DATA, **options):  # noqa: B008
    return stockade.train(model, data, threat, **{"epochs": 3, "batch_size": 16} | options)


@pytest.fixture(scope="module")
def teacher():
    return train("resnet8", method="n-fgsm", classes=["red", "green", "blue"]).model


@pytest.mark.parametrize(("temperature", "loss"), [(1, 0.732018), (2, 1.067155)])
def test_knowledge_distillation_has_the_teacher_on_the_left(temperature, loss):
    student, taught = linear([[0]] * 3, [0, 0, 0]), Classifier(linear([[0]] * 3, [3, 0, 0]))
    batch = batch_of(torch.zeros(1, 1, 1, 1), torch.tensor([0]), Linf(0), teachers=(taught,))
    objective = KnowledgeDistillation(temperature=temperature, alpha=1)
    assert loss_of(objective, student, batch) == pytest.approx(loss, abs=1e-5)
    assert loss_of(replace(objective, alpha=0), student, batch) == pytest.approx(1.098612, abs=1e-5)


@pytest.mark.parametrize(
    ("objective", "done", "loss"),
    [(Ard(temperature=1), 1, 0.290983), (Rslad(), 1, 0.275046), (Iad(), 1, 0.291492), (Iad(), 0.1, 0.290983)],
)
def test_the_adversarial_losses(objective, done, loss):
    model, batch = toy_pair(done=done)
    crafted = objective.craft(model, batch)
    assert torch.allclose(crafted[0] if isinstance(crafted, tuple) else crafted, WORST)
    assert objective.score(model, batch, crafted).item() == pytest.approx(loss, abs=1e-5)


def test_ard_without_an_attack_is_knowledge_distillation_and_rslad_reads_no_label():
    plain = loss_of(KnowledgeDistillation(temperature=3, alpha=0.4), *toy_pair(0))
    assert loss_of(Ard(temperature=3, alpha=0.4), *toy_pair(0)) == pytest.approx(plain)
    model, batch = toy_pair()
    assert loss_of(Rslad(), model, replace(batch, labels=1 - batch.labels)) == pytest.approx(0.275046, abs=1e-5)


class Fixed:
    """A tap whose student has these features, and no cross-entropy."""

    def __init__(self, features):
        self.features = features

    def read(self, *_):
        return self.features


def distance(kind, student, taught, mask=None):
    student, taught = (Features(torch.tensor([[99.0, 0]]), one, one.mean((2, 3))) for one in (student, taught))
    objective, prepared = kind(alpha=1), {"tap": Fixed(student)} | ({} if mask is None else {"mask": mask})
    details = {"teachers": (lambda _: objective.phi(taught),), "prepared": prepared}
    return loss_of(objective, None, batch_of(torch.zeros(1, 1, 1, 1), torch.tensor([0]), Linf(0), **details))


def test_the_feature_distances():
    ramp = torch.tensor([1.0, 2, 3, 4]).view(1, 4, 1, 1)
    assert [distance(kind, 0 * ramp, ramp) for kind in FEATURE_METHODS] == pytest.approx([7.5, 7.5, 15])
    assert FrequencyDistillation().phi(Features(None, None, ramp.flatten(1))).tolist() == [
        [-2, -2, 10, -2, 0, -2, 0, 2]
    ]
    left = torch.tensor([[[[1.0, 0]]]])
    assert [distance(kind, left, left.flip(3)) for kind in FEATURE_METHODS] == [0, 1, 0]
    mask = torch.tensor([[1.0, 0, -2, 0], [5, 5, 5, 5]])
    assert [distance(kind, 0 * ramp, ramp, mask) for kind in FEATURE_METHODS[:2]] == [9.25, 9.25]


@pytest.mark.parametrize("kind", FEATURE_METHODS)
def test_the_distance_starts_at_zero_and_the_teacher_and_the_statistics_stay(kind):
    teacher = zoo.build("resnet8", channels=3, size=(8, 8), classes=5).eval()
    student, (pixels, labels), before = copy.deepcopy(teacher), noise_images(), weights_of(teacher)
    objective = kind(frozen=True)
    course = course_of((pixels, labels), objective, teachers=(teacher,), addons=(ClassMask(epochs=1),))
    course = objective.prepare(student, course)
    learner, mask = Learner(student.train(), course), course.prepared["mask"].clone()
    plain = nn.functional.cross_entropy(teacher(pixels), labels).item()
    assert learner.step(batch_of(pixels, labels, Linf(0))) == pytest.approx(plain, abs=1e-5)
    assert same(before, weights_of(teacher))
    assert torch.equal(student.stem[1].running_mean, before["stem.1.running_mean"])
    assert not torch.equal(student.stem[1].weight, before["stem.1.weight"])
    assert torch.equal(mask, course.prepared["mask"])
    assert mask.shape == (5, 128 if kind is FrequencyDistillation else 64)


def test_the_mask_finds_the_features_of_each_new_class():
    mask = ClassMask(normalise=True).fit(Calls(None, lambda _, x: x.mean((2, 3))), course_of(DATA))
    assert torch.equal(mask.argmax(1), torch.arange(3))
    assert mask.square().mean().item() == pytest.approx(1)


@pytest.mark.parametrize("name", TAUGHT)
def test_every_method_learns_from_a_teacher(name, teacher, tmp_path):
    before, features = teacher.digest(), catalogue.method_class(name).teacher == "features"
    data = shaded_images(classes=2) if features else DATA
    options = {"classes": ["one", "other"], "addons": ["class-mask:epochs=5"]} if features else {}
    report = train(
        None if features else "small-cnn-8", data=data, method=name, teacher=teacher, out=tmp_path, **options
    )
    assert report.audit.robust_accuracy > 0.9
    assert stockade.load(tmp_path / "model")(DATA[0]).shape[1] == (2 if features else 3)
    assert any("pooled after the layer stages" in note for note in report.notes) == features
    assert teacher.digest() == before


def test_a_student_that_starts_as_its_teacher_shares_its_normalisation(teacher):
    losses = [
        train(None, teacher=teacher, epochs=1, rate=1e-9, **naming).epochs[-1]["loss"]
        for naming in ({"mean": 0.5, "std": 0.25}, {"teacher_mean": 0.5, "teacher_std": 0.25})
    ]
    assert losses[0] == pytest.approx(losses[1])


def test_a_transformer_is_held_by_its_pooled_features_and_not_its_patches():
    from torchvision.models import VisionTransformer

    report = train(None, None, teacher=VisionTransformer(8, 4, 1, 1, 8, 8, num_classes=3), epochs=1)
    assert report.settings["method"].startswith("pooled-feature-distillation")
    assert any("input of the layer heads.head" in note for note in report.notes)


def test_a_larger_alpha_keeps_the_student_nearer(teacher):
    def gap(alpha):
        student = train("resnet8", None, method=f"feature-map-distillation:alpha={alpha}", teacher=teacher).model
        ours, theirs = (one.network.stages(one.network.stem(DATA[0])) for one in (student, teacher))
        return (ours - theirs).square().mean()

    assert gap(100) < gap(0) / 10


def test_a_teachers_classes_are_matched_by_name_and_a_useless_one_is_reported(teacher):
    flipped = Calls(teacher, lambda network, x: network(x).flip(1))
    options = {"method": "knowledge-distillation:alpha=1", "classes": ["red", "green", "blue"]}
    named = train("small-cnn-8", None, teacher=Model(flipped, Card(class_names=("blue", "green", "red"))), **options)
    assert named.audit.clean_accuracy > 0.9
    assert any(
        "little better than guessing" in text for text in train("small-cnn-8", teacher=flipped, **options).warnings
    )


def test_a_teacher_from_a_users_file_gets_its_weights_and_normalisation(teacher, tmp_path):
    (tmp_path / "nets.py").write_text("from stockade.zoo.resnets import *\nnet = lambda: CifarResNet(3, 3, 1)")
    save_file(teacher.network.state_dict(), tmp_path / "w.safetensors")
    flags = f"--teacher {tmp_path}/nets.py:net --teacher-weights {tmp_path}/w.safetensors --teacher-std 1,1 --epochs 1"
    assert main(f"train --data {SAMPLE}/test.npz --out {tmp_path}/out --model resnet8 {flags}".split()) == 2
    naming = {"teacher": f"{tmp_path}/nets.py:net", "teacher_weights": tmp_path / "w.safetensors", "teacher_mean": 0.5}
    report = train(None, epochs=1, **naming)
    assert report.settings["method"].startswith("feature-map-distillation")
    assert (report.model.card.mean, report.settings["teacher_sha256"]) == ((0.5,), [teacher.digest()])
    assert train("small-cnn-8", teacher=teacher, epochs=1).settings["method"].startswith("rslad")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "rslad", "teacher": ()}, "Give --teacher"),
        ({"method": "ard"}, "5 classes, not 3.*feature method"),
        ({"method": "iad", "teacher": [small_cnn()] * 2}, "one --teacher"),
        ({"method": "rslad", "addons": ["class-mask"]}, "weighs features"),
        ({"method": "feature-map-distillation"}, "student has 16 x 2 x 2 features and the teacher 8 x 4 x 4"),
        ({"method": "feature-map-distillation:layer=nope"}, "Some that do"),
    ],
)
def test_what_cannot_be_distilled_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        train("small-cnn-8", **{"teacher": small_cnn()} | options)


def test_defensive_distillation_blinds_pgd_and_not_the_audit():
    threat, data = Linf(0.2), shaded_images(480)
    report = train("small-cnn-8", threat, data, method="defensive-distillation", epochs=10, rate=0.1)
    assert report.model(data[0]).abs().mean() > 100
    assert stockade.attack(report.model, data, threat, method="pgd").robust_accuracy > 0.5
    assert stockade.audit(report.model, data, threat).robust_accuracy < 0.05
