"""A secret key, and draws that follow from it alone. They are the same in every release and on every machine."""

import hashlib
import hmac
import math
import secrets
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from stockade.core.errors import require

_LENGTH = 32


@dataclass(frozen=True)
class Key:
    """Each purpose has a label of its own. A label's HMAC-SHA256 seeds SHAKE-256, which gives its draws."""

    secret: bytes = field(repr=False)

    def __post_init__(self) -> None:
        require(len(self.secret) == _LENGTH, f"A key has {_LENGTH} bytes, not {len(self.secret)}. Copy it again.")

    @classmethod
    def fresh(cls) -> Key:
        return cls(secrets.token_bytes(_LENGTH))

    @classmethod
    def of(cls, tensor: Tensor) -> Key:
        return cls(tensor.cpu().numpy().tobytes())

    @property
    def tensor(self) -> Tensor:
        return torch.tensor(list(self.secret), dtype=torch.uint8)

    def sign(self, label: str, data: bytes = b"") -> bytes:
        return hmac.digest(self.secret, label.encode() + b"\0" + data, "sha256")

    def child(self, label: str) -> Key:
        return Key(self.sign("child", label.encode()))

    def uniform(self, label: str, *shape: int) -> Tensor:
        """In [0, 1)."""
        return ((self._words(label, shape) >> 8) / 2**24).float()

    def normal(self, label: str, *shape: int) -> Tensor:
        return torch.special.ndtri((self._words(label, shape).double() + 0.5) / 2**32).float()

    def integers(self, label: str, below: int, *shape: int) -> Tensor:
        """No value's chance is off by more than 2^-32."""
        return self._words(label, shape) * below >> 32

    def order(self, label: str, count: int) -> Tensor:
        return self._words(label, (count,)).argsort(stable=True)

    def _words(self, label: str, shape: tuple[int, ...]) -> Tensor:
        stream = hashlib.shake_256(self.sign("draws", label.encode())).digest(4 * math.prod(shape))
        return torch.from_numpy(np.frombuffer(stream, "<u4").astype(np.int64)).reshape(shape)


def in_8_bits(pixels: Tensor) -> Tensor:
    return pixels if pixels.dtype == torch.uint8 else (pixels * 255).round().clamp(0, 255).to(torch.uint8)


def as_bytes(pixels: Tensor) -> list[bytes]:
    """Each image as 8-bit pixels, channels first: what a keyed choice about a query is made from."""
    return [image.tobytes() for image in in_8_bits(pixels.detach()).cpu().numpy()]
