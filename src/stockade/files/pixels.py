"""Checking pixel values, and bringing images to a model's channels and size."""

import math

import numpy as np
lazy from PIL import Image

from stockade.core.errors import InputError, require
from stockade.core.model import Framing
from stockade.files.source import Array, Batch

MAX_PIXELS = 80_000_000  # of one image; just under the size at which Pillow suspects a decompression bomb
LUMA = np.array([0.299, 0.587, 0.114])  # ITU-R 601, as in Pillow and torchvision
ALPHA_DROPPED = "The alpha channel was dropped, not blended"


def check_size(height: int, width: int, name: str) -> None:
    require(
        0 < height * width <= MAX_PIXELS,
        f"{name} has {height}x{width} pixels, but an image must have 1 to {MAX_PIXELS:,}. Resize or remove it.",
    )


def check_range(low: float, high: float, name: str) -> None:
    """Refuse floats outside [0, 1], with a guess at what they are. A NaN anywhere makes both extremes NaN."""
    if low >= 0 and high <= 1:
        return
    require(math.isfinite(low + high), f"There are NaN or infinite pixels in {name}. Repair or remove those images.")
    if low > -1e-3 and high < 1 + 1e-3:
        advice = "If that is rounding error, clamp them to [0, 1] first."
    elif low >= 0 and 5 < high <= 255:
        advice = "They look like 0-255 values: divide them by 255."
    elif low > -20 and high < 20:
        advice = "They look normalised: give the plain pixels, and pass the normalisation as --mean and --std."
    else:
        advice = "Scale them to that range."
    raise InputError(f"The pixels of {name} run from {low:.8g} to {high:.8g}, but must lie in [0, 1]. {advice}")


def checked(pixels: Array, name: str, changes: tuple[str, ...] = ()) -> Batch:
    """NHWC pixels of any accepted type as a batch."""
    if pixels.dtype == np.uint8:
        return Batch(pixels, name, changes)
    if pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2:
        return Batch(pixels / np.float32(65535), name, (*changes, "16-bit values were divided by 65535"))
    require(
        pixels.dtype.kind == "f",
        f"The pixels of {name} are {pixels.dtype}, which has no known scale. Give uint8 (0-255) or floats in [0, 1].",
    )
    check_range(float(pixels.min()), float(pixels.max()), name)
    return Batch(pixels.astype(np.float32, copy=False), name, changes)


def conform(batch: Batch, channels: int | None, framing: Framing | None) -> Batch:
    """Images with the given channels and size. Those that have them already are left untouched."""
    pixels, name, changes = batch
    if pixels.shape[3] == 4 and channels in (1, 3):
        pixels, changes = pixels[..., :3], (*changes, ALPHA_DROPPED)
    if pixels.shape[3] == 3 and channels == 1:
        pixels, changes = _grey(pixels), (*changes, "Colour was turned to grey, as 0.299 R + 0.587 G + 0.114 B")
    if framing is not None and pixels.shape[1:3] != tuple(framing.size):
        pixels, changes = np.stack([_frame(image, framing, name) for image in pixels]), (*changes, _describe(framing))
    batch = Batch(pixels, name, changes)
    if pixels.shape[3] == 1 and channels == 3:
        return grey_to_rgb(batch)
    require(
        channels in (None, pixels.shape[3]),
        f"{name} has {pixels.shape[3]} channel(s), but the model takes {channels}. Only grey and RGB are converted.",
    )
    return batch


def grey_to_rgb(batch: Batch) -> Batch:
    return Batch(batch.pixels.repeat(3, 3), batch.name, (*batch.changes, "Grey was copied to all 3 channels"))


def _grey(pixels: Array) -> Array:
    if pixels.dtype != np.uint8:
        return (pixels @ LUMA).astype(np.float32)[..., None]
    return np.stack([np.asarray(Image.fromarray(image).convert("L")) for image in pixels])[..., None]


def _frame(image: Array, framing: Framing, name: str) -> Array:
    """One HWC image, exactly as the evaluation transforms of timm and torchvision give it."""
    height, width = _resized_size(image.shape[0], image.shape[1], framing)
    check_size(height, width, f"{name}, once resized,")
    # A crop share above 1 pads with black.
    top, left = (
        round(spare / 2) if spare >= 0 else -(-spare // 2)
        for spare in (height - framing.size[0], width - framing.size[1])
    )

    def frame(plane: Array) -> Array:
        resized = Image.fromarray(plane).resize((width, height), Image.Resampling[framing.interpolation.upper()])
        return np.asarray(resized.crop((left, top, left + framing.size[1], top + framing.size[0])))

    if image.dtype == np.uint8 and image.shape[2] == 3:
        return frame(image)
    framed = np.stack([frame(plane) for plane in image.transpose(2, 0, 1)], axis=2)
    return framed if framed.dtype == np.uint8 else framed.clip(0, 1)  # bicubic overshoots; uint8 saturates by itself


def _resized_size(height: int, width: int, framing: Framing) -> tuple[int, int]:
    if framing.crop is None:
        return framing.size
    least_height, least_width = (math.floor(side / framing.crop) for side in framing.size)
    if least_height == least_width:  # torchvision's Resize rounds down, timm's ResizeKeepRatio to the nearest
        shorter = min(height, width)
        return least_height * height // shorter, least_width * width // shorter
    ratio = min(height / least_height, width / least_width)
    return round(height / ratio), round(width / ratio)


def _describe(framing: Framing) -> str:
    how = "stretching" if framing.crop is None else f"keeping the aspect ratio and the central {framing.crop:.1%}"
    return f"Images were resized to {framing.size[0]}x{framing.size[1]} ({framing.interpolation}, {how})"
