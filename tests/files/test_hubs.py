import json
import math
import socket
import sys
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision.transforms import functional

from stockade.core.errors import InputError
from stockade.core.model import Framing
from stockade.files.folder import save_model
from stockade.files.hubs import OTHER_CROP, crop_share, timm_models, torchvision_models
from stockade.files.hubs.image_processors import FAMILIES, describe_processor
from stockade.files.models import Task, load

PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(301, 411, 3), dtype=np.uint8))
IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
NAMES = ("ant", "bee", "cat", "dog", "eel")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("something was to be downloaded"))


def framed(framing, photo=PHOTO):
    method = Image.Resampling[framing.interpolation.upper()]
    if framing.crop is None:
        return functional.to_tensor(photo.resize(framing.size[::-1], method))
    resized = functional.resize(photo, math.floor(framing.size[0] / framing.crop), method)
    return functional.to_tensor(functional.center_crop(resized, framing.size))


def prepared(card, photo=PHOTO):
    return functional.normalize(framed(card.framing, photo), card.mean, card.std)


def assert_survives_saving(model, folder, images=IMAGES):
    save_model(model, folder)
    again = load(folder)
    assert torch.equal(again(images), model(images))
    assert again.card == replace(model.card, notes=())


def tiny_vit(kind=transformers.ViTForImageClassification, **settings):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 64, "patch_size": 32}
    return kind(transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes, **settings)).eval()


@pytest.fixture
def vit(tmp_path):
    """A network, saved with its processor in tmp_path / "vit"."""
    network = tiny_vit(id2label=dict(enumerate(NAMES)))
    network.save_pretrained(tmp_path / "vit")
    processor = transformers.ViTImageProcessor(size=64, image_mean=[0.1, 0.2, 0.3], image_std=[0.4, 0.5, 0.6])
    processor.save_pretrained(tmp_path / "vit")
    return network


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_crop_shares_give_back_the_exact_size():
    pairs = [(size, resized) for size in range(200, 260) for resized in range(size, 300)]
    assert all(math.floor(size / crop_share(size, resized)) == resized for size, resized in pairs)


@pytest.mark.parametrize("name", ["resnet50", "resnet50.IMAGENET1K_V1", "inception_v3", "efficientnet_b1"])
def test_torchvision_preprocessing_is_the_librarys(name):
    builder, _, tag = name.partition(".")
    transform = torchvision.models.get_model_weights(builder)[tag or "DEFAULT"].transforms()
    torch.testing.assert_close(prepared(torchvision_models.describe(name)), transform(PHOTO))


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet18.tv_in1k", "convnext_base.fb_in22k_ft_in1k_384"])
def test_timm_preprocessing_is_the_librarys(name):
    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    card = timm_models.describe(name)
    torch.testing.assert_close(prepared(card), timm.data.create_transform(**config)(PHOTO))
    assert (card.class_names[1], card.notes) == ("goldfish, Carassius auratus", ())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("ViT", {"do_normalize": False, "size": {"height": 20, "width": 30}}),
        ("ViT", {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]}),
    ],
)
def test_transformers_preprocessing_is_the_librarys(family, settings):
    kind = getattr(transformers, f"{family}ImageProcessorPil", None) or getattr(transformers, f"{family}ImageProcessor")
    processor = kind(**settings)
    card = describe_processor(processor)
    assert card.notes == ((OTHER_CROP,) if family == "DeiT" else ())
    # Even margins, since libraries round an odd one differently. DeiT's own framing is matched only on squares.
    photo = PHOTO.crop((0, 0, 300, 300) if family == "DeiT" else (0, 0, 400, 200))
    expected = processor(photo, return_tensors="pt")["pixel_values"][0]
    torch.testing.assert_close(prepared(card, photo), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("MobileViT", {}), ("ViT", {"do_rescale": False}), ("Bit", {"do_center_crop": False})],
)
def test_preprocessing_that_a_card_cannot_hold_is_refused(family, settings):
    with pytest.raises(InputError):
        describe_processor(getattr(transformers, f"{family}ImageProcessor")(**settings))


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("torchvision/squeezenet1_1", torchvision.models.squeezenet1_1),
        ("torchvision/mnasnet0_5", torchvision.models.mnasnet0_5),
        ("timm/test_resnet", lambda **head: timm.create_model("test_resnet", **head)),
    ],
)
@pytest.mark.parametrize("classes", [5, 1000])
def test_the_head_comes_from_the_weights(tmp_path, name, build, classes):
    network = build(num_classes=classes).eval()
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    model = load(name, weights=tmp_path / "weights.pt")
    assert torch.equal(model(IMAGES), network(functional.normalize(IMAGES, model.card.mean, model.card.std)))
    assert (model.card.class_names is None) == (classes == 5)
    assert "assumed" in model.card.notes[0]
    assert_survives_saving(model, tmp_path / "model")


def test_published_torchvision_weights_come_through_its_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    network = torchvision.models.squeezenet1_1()
    cached = tmp_path / "hub/checkpoints" / torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    torch.save(network.state_dict(), cached)
    model = load("torchvision/squeezenet1_1")
    assert model.digest() == load(network).digest()
    assert (model.card.class_names[1], model.card.notes, model.network.training) == ("goldfish", (), False)


def test_googlenet_keeps_the_input_transform_of_its_published_weights(tmp_path):
    network = torchvision.models.googlenet(aux_logits=False, init_weights=False, transform_input=True).eval()
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    assert load("torchvision/googlenet", weights=tmp_path / "weights.pt").network.transform_input


def test_timm_weights_without_a_head_are_refused(tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=0).state_dict(), tmp_path / "weights.pt")
    with pytest.raises(InputError, match="2 missing"):
        load("timm/test_resnet", weights=tmp_path / "weights.pt")
    with pytest.raises(InputError, match="no trained classification head"):
        load("timm/vit_small_patch14_dinov2.lvd142m")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("torchvision/resnet5", "Did you mean resnet50"),
        ("torchvision/resnet50.V9", "resnet50.IMAGENET1K_V1"),
        ("torchvision/fasterrcnn_resnet50_fpn", "no image classifier"),
        ("timm/resnet18.a1_in1", "Did you mean resnet18.a1_in1k"),
    ],
)
def test_unknown_names_get_a_suggestion(name, cause):
    with pytest.raises(InputError, match=cause):
        load(name)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"pip install .timm>="):
        load("timm/resnet18")


@pytest.mark.parametrize(
    "architecture",
    [
        {"source": "timm", "name": "local-dir:elsewhere"},
        {"source": "torchvision", "name": "get_model"},
        {"source": "transformers", "name": "pipeline", "config": {"model_type": "vit"}},
    ],
)
def test_a_folder_can_name_only_listed_architectures(tmp_path, vit, architecture):
    save_model(load(tmp_path / "vit"), tmp_path / "model")
    edit(tmp_path / "model/stockade.json", architecture=architecture)
    with pytest.raises(InputError, match="no image classifier"):
        load(tmp_path / "model")


def test_a_save_pretrained_folder_brings_everything(tmp_path, vit, capfd):
    capfd.readouterr()
    model = load(tmp_path / "vit")
    assert capfd.readouterr() == ("", "")
    expected = vit(functional.normalize(IMAGES, [0.1, 0.2, 0.3], [0.4, 0.5, 0.6])).logits
    torch.testing.assert_close(model(IMAGES), expected)
    assert (model.card.class_names, model.card.framing, model.card.notes) == (NAMES, Framing(size=(64, 64)), ())
    assert_survives_saving(model, tmp_path / "model")
    tiny_vit(num_labels=5).load_state_dict(load_file(tmp_path / "model/model.safetensors"))


def test_unknown_preprocessing_is_said_and_placeholders_are_no_names(tmp_path):
    network = tiny_vit(num_labels=3).half()
    network.save_pretrained(tmp_path, max_shard_size="10KB")
    model = load(tmp_path)
    torch.testing.assert_close(model(IMAGES), network.float()(IMAGES).logits)
    assert model.card.class_names is None
    assert "no preprocessor_config.json" in model.card.notes[0]
    assert "No mean or std" in model.card.notes[1]
    assert len(load(tmp_path, mean=0.5, std=0.5).card.notes) == 1


def test_a_bare_library_module_is_taken_as_it_is(vit):
    model = load(vit)
    assert torch.equal(model(IMAGES), vit(IMAGES).logits)
    assert "No mean or std" in model.card.notes[0]


def test_other_weights_replace_a_transformers_head(tmp_path, vit):
    other = tiny_vit(num_labels=3)
    torch.save({"model": other.state_dict()}, tmp_path / "weights.pt")
    model = load(tmp_path / "vit", weights=tmp_path / "weights.pt", mean=0, std=1)
    torch.testing.assert_close(model(IMAGES), other(IMAGES).logits)
    assert model.card.class_names is None


def test_a_backbone_opens_only_for_training(tmp_path):
    backbone = tiny_vit(transformers.ViTModel)
    backbone.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no trained classification head"):
        load(tmp_path)
    model = load(tmp_path, fresh_for=Task((3, 64, 64), 4))
    assert model(IMAGES).shape == (2, 4)
    assert torch.equal(model.network.vit.embeddings.cls_token, backbone.embeddings.cls_token)


def test_partial_transformers_weights_are_refused(tmp_path, vit):
    state = {name: value for name, value in vit.state_dict().items() if name != "vit.layernorm.bias"}
    save_file(state, tmp_path / "vit/model.safetensors")
    with pytest.raises(InputError, match="1 missing"):
        load(tmp_path / "vit")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"auto_map": {"AutoModelForImageClassification": "custom.Model"}}, "its own code"),
        ({"model_type": "timm_wrapper"}, "wraps a timm model"),
        ({"model_type": "bert"}, "no image classifier"),
        ({"intermediate_size": 16}, "has the shape"),
        ({"num_hidden_layers": 0}, "left over"),
        ({"id2label": {"0": "ant", "1": "bee"}}, "names 2 classes"),
    ],
)
def test_bad_configurations_are_refused(tmp_path, vit, changes, cause):
    edit(tmp_path / "vit/config.json", **changes)
    with pytest.raises(InputError, match=cause):
        load(tmp_path / "vit")


def test_a_configuration_chooses_no_kernel_and_no_other_file(tmp_path, vit):
    expected = load(tmp_path / "vit")(IMAGES)
    edit(tmp_path / "vit/config.json", attn_implementation="not-a-kernel", transformers_weights="other.safetensors")
    assert torch.equal(load(tmp_path / "vit")(IMAGES), expected)


def test_a_hub_name_fetches_no_weights_when_given_some(tmp_path, vit, monkeypatch):
    import huggingface_hub

    fetched = []

    def download(name, file):
        fetched.append(file)
        if file != "config.json":
            raise huggingface_hub.errors.LocalEntryNotFoundError("offline")
        return tmp_path / "vit" / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda name, file: "known to be absent")
    load("owner/name", weights=tmp_path / "vit/model.safetensors")
    assert all(file.endswith(".json") for file in fetched)

    # A preprocessor that merely could not be reached is not taken for one that does not exist.
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda name, file: None)
    with pytest.raises(InputError, match=r"preprocessor_config\.json could not be fetched"):
        load("owner/name", weights=tmp_path / "vit/model.safetensors")
