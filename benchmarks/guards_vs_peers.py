"""The guards that ART also has, and certification by smoothing, beside ART and a plain loop."""

import argparse
import logging
import warnings
from pathlib import Path

import torch
from common import best, print_row, reference, timed
from torch import Tensor, nn

import stockade
from stockade.commands.certification import noise_seed
from stockade.core.guarded import Bare, Context, State
from stockade.guards.fitting import resolve_guard
from stockade.guards.model_changes import thermometer_bits
from stockade.guards.pixel_defend import PixelCnn
from stockade.guards.smoothing import RandomizedSmoothing


def wrapped(net: nn.Module, shape: tuple[int, ...], classes: int) -> object:
    from art.estimators.classification import PyTorchClassifier

    return PyTorchClassifier(net, nn.CrossEntropyLoss(), shape, classes, device_type="cpu")


@torch.no_grad()
def purifiers(pixels: Tensor) -> None:
    from art.defences import preprocessor as art

    pixels = pixels.clamp(0.07, 0.93)  # under NumPy 2, ART's PixelDefend overflows on darker or lighter values
    net, unit = PixelCnn(3, 256), {"clip_values": (0, 1)}
    context = Context(Bare(None, None, 64), State(net=net), pixels.device)
    # ART's PixelDefend makes one pass over the unchanged image. Ours conditions on the purified pixels.
    lent = wrapped(net, pixels.shape[1:], 256)
    lent.get_activations = lambda x, **_: net(torch.from_numpy(x).movedim(3, 1)).softmax(4).numpy()
    cnn = art.PixelDefend(eps=16, pixel_cnn=lent)
    peers = {
        "jpeg": (art.JpegCompression(quality=75, **unit), None),
        "bit-depth": (art.FeatureSqueezing(bit_depth=5, **unit), None),
        "median-smoothing": (art.SpatialSmoothing(window_size=2), None),
        "median-smoothing:size=3": (art.SpatialSmoothing(window_size=3), None),
        "thermometer": (art.ThermometerEncoding(num_space=16, **unit), 2**20),
        "tv-minimisation": (art.TotalVarMin(prob=0.5, **unit), 2**16),
        "pixel-defend:levels=256": (cnn, 2**16),
    }
    for name, (peer, most) in peers.items():
        part, method = pixels[: most and max(most // pixels[0].numel(), 1)], resolve_guard(name)
        array = part.movedim(1, 3).contiguous().numpy()  # ART's own layout
        purify = getattr(method, "purify", lambda x, _: thermometer_bits(x, 16))
        ours, theirs = best(lambda: purify(part, context)), best(lambda: peer(array))  # noqa: B023
        print_row([name, f"{len(part)} of {part.shape[2]} px", len(part) / ours, len(part) / theirs, theirs / ours])


@torch.no_grad()
def detectors(model: nn.Module, data: tuple[Tensor, Tensor]) -> None:
    """ART's detectors run a network that the user brings, so they get ours."""
    from art.defences.detector.evasion import BinaryActivationDetector, BinaryInputDetector

    pixels, array = data[0][:512], data[0][:512].numpy()
    for name in ("binary-detector:epochs=1", "cascade:epochs=1"):
        guarded = stockade.guard(model, data, method=name, audited=0).model
        state, victim = guarded.guards[0].state, wrapped(model, pixels.shape[1:], 10)
        if "cascade" in name:
            flat = nn.Sequential(model[0], *(getattr(model[1], part) for part in ("conv1", "bn1")), nn.ReLU())
            flat.extend([*model[1].layer1, *model[1].layer2[:1]])
            front = wrapped(flat, pixels.shape[1:], 10)
            peer = BinaryActivationDetector(front, wrapped(state.net[0], (32, 16, 16), 2), len(front.layer_names) - 1)
        else:
            peer = BinaryInputDetector(wrapped(state.net, pixels.shape[1:], 2))
        ours = best(lambda: guarded.answer(pixels))  # noqa: B023
        theirs = best(lambda: (peer.detect(array), victim.predict(array)))  # noqa: B023
        print_row(
            [f"{name.partition(':')[0]}, with the answer", "512 of 32 px", 512 / ours, 512 / theirs, theirs / ours]
        )


@torch.no_grad()
def certification(model: nn.Module, pixels: Tensor, labels: Tensor) -> None:
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    method = RandomizedSmoothing(sigma=0.03)  # so little that the model is right, and no image is skipped

    def plain() -> list[float | None]:
        radii = []
        for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
            generator = torch.Generator().manual_seed(noise_seed(0, index))
            first, second = (
                torch.cat([model(copies).argmax(1) for copies in method.copies(image, count, generator)])
                for count in (method.votes, method.samples)
            )
            radius = method.radius(int((second == label).sum()))
            radii.append(radius if first.bincount().argmax() == label and radius >= 0 else None)
        return radii

    method.radius(1)  # no side is timed importing SciPy
    report, ours = timed(stockade.certify, model, (pixels, labels), stockade.L2(0.03), method=method, device="cpu")
    radii, loop = timed(plain)
    peer = PyTorchRandomizedSmoothing(
        model, nn.CrossEntropyLoss(), pixels.shape[1:], 10, device_type="cpu", sample_size=100, scale=method.sigma
    )
    _, theirs = timed(peer.certify, pixels.numpy(), method.samples)
    size, same = f"{len(pixels)} of 32 px", "the same radii" if radii == report.radii else "OTHER RADII"
    print_row([f"certify, beside a plain loop with {same}", size, len(pixels) / ours, len(pixels) / loop, loop / ours])
    print_row(["certify", size, len(pixels) / ours, len(pixels) / theirs, theirs / ours])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("--only", choices=["purifiers", "detectors", "certification"])
    options = parser.parse_args()
    nets = reference(options.assets)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    model, (pixels, labels) = nets.load("cifar10_resnet20"), nets.images("cifar10_test", 600)
    print_row(["Guard", "Images", "Ours a second", "The peer's", "We are faster by"], header=True)
    if options.only in (None, "purifiers"):
        purifiers(pixels[:256])
        purifiers(nn.functional.interpolate(pixels[:16], 224, mode="bicubic").clamp(0, 1))
    if options.only in (None, "detectors"):
        detectors(model, (pixels, labels))
    if options.only in (None, "certification"):
        right = (model(pixels[:40]).softmax(1).gather(1, labels[:40, None])[:, 0] > 0.999).nonzero()[:16, 0]
        certification(model, pixels[right], labels[right])


if __name__ == "__main__":
    main()
