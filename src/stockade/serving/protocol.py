"""The Open Inference Protocol's messages, with Triton's extension for binary tensors."""

import json
import math
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stockade.core.model import Card

_TYPES: dict[str, np.dtype[Any]] = {"FP32": np.dtype("<f4"), "UINT8": np.dtype("u1")}
_OUTPUTS = {"probabilities": ("FP32", "<f4"), "label": ("INT64", "<i8")}
_SLACK = 2**16  # bytes of JSON around the pixels


class Refusal(Exception):
    """A request that gets an error for an answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def expect(condition: object, message: str, status: int = 400) -> None:
    if not condition:
        raise Refusal(status, message)


class Query(NamedTuple):
    images: Tensor  # NCHW; uint8, or float32 in [0, 1]
    outputs: dict[str, bool]  # those that are wanted, and whether in binary
    id: str | None


@dataclass(frozen=True)
class Signature:
    """What the served model takes and gives."""

    name: str
    shape: tuple[int, ...]  # channels, height, width
    classes: int
    card: Card
    version: str  # of stockade

    @property
    def most_images(self) -> int:
        return max(min(2**23 // math.prod(self.shape), 256), 1)

    @property
    def most_json_images(self) -> int:
        """Fewer, since nothing else is answered while their text is parsed."""
        return max(min(2**20 // math.prod(self.shape), 256), 1)

    @property
    def most_bytes(self) -> int:
        return max(4 * self.most_images, 32 * self.most_json_images) * math.prod(self.shape) + _SLACK

    def metadata(self) -> dict[str, Any]:
        framing, names = self.card.framing, self.card.class_names
        details = {
            "max_images": self.most_images,
            "max_json_images": self.most_json_images,
            "max_bytes": self.most_bytes,
            "class_names": names and json.dumps(names),  # the protocol's parameters cannot be lists
            "crop": framing and framing.crop,
            "interpolation": framing.interpolation if framing else "bilinear",
        }
        return {
            "name": self.name,
            "platform": "pytorch",
            "inputs": [{"name": "images", "datatype": "FP32", "shape": [-1, *self.shape]}],
            "outputs": [
                {"name": "probabilities", "datatype": "FP32", "shape": [-1, self.classes]},
                {"name": "label", "datatype": "INT64", "shape": [-1]},
            ],
            "parameters": {name: value for name, value in details.items() if value is not None},
        }

    def read(self, body: bytes, json_length: int | None) -> Query:
        length = len(body) if json_length is None else json_length
        expect(length <= len(body), "Inference-Header-Content-Length is more than the body's length.")
        request = self._parse(body[:length])
        inputs, identifier = request.get("inputs"), request.get("id")
        expect(_is_objects(inputs) and len(inputs) == 1, '"inputs" must be a list of one tensor.')
        expect(identifier is None or (isinstance(identifier, str) and len(identifier) <= 256), '"id" is a short text.')
        return Query(self._images(inputs[0], memoryview(body)[length:]), _wanted(request), identifier)

    def write(self, query: Query, probabilities: Tensor, labels: Tensor) -> tuple[bytes, int | None]:
        """The body and, if binary tensors follow its JSON, the length of that."""
        outputs, blocks = list[dict[str, Any]](), []
        for name, binary in query.outputs.items():
            values, (kind, layout) = (labels if name == "label" else probabilities).numpy(), _OUTPUTS[name]
            outputs.append({"name": name, "datatype": kind, "shape": values.shape})
            if binary:
                blocks.append(values.astype(layout, copy=False).tobytes())
                outputs[-1]["parameters"] = {"binary_data_size": len(blocks[-1])}
            else:
                outputs[-1]["data"] = values.ravel().tolist()
        answer = {"model_name": self.name, "outputs": outputs} | ({} if query.id is None else {"id": query.id})
        text = json.dumps(answer, allow_nan=False).encode()
        return b"".join([text, *blocks]), len(text) if blocks else None

    def _parse(self, text: bytes) -> Any:
        # Counted first, since each bracket and comma becomes an object many times its size.
        channels, height, width = self.shape
        parts = self.most_json_images * (1 + channels * (1 + height * (1 + width))) + 1000
        expect(
            sum(map(text.count, (b",", b"[", b"{"))) <= parts,
            f"JSON can hold at most {self.most_json_images} images. Send fewer, or binary tensors.",
            413,
        )
        try:
            request = json.loads(text)
        except ValueError, RecursionError:
            raise Refusal(400, "The body is not JSON. Binary tensors need Inference-Header-Content-Length.") from None
        expect(isinstance(request, dict), "The request must be a JSON object.")
        return request

    def _images(self, tensor: dict[str, Any], binary: memoryview) -> Tensor:
        shape: Any = tensor.get("shape")
        kind, size = tensor.get("datatype"), _parameters(tensor).get("binary_data_size")
        expect(tensor.get("name") == "images", 'The input must be named "images".')
        expect(isinstance(kind, str) and kind in _TYPES, '"datatype" must be FP32, for pixels in [0, 1], or UINT8.')
        whole = isinstance(shape, list) and all(type(side) is int for side in shape)
        expect(
            whole and shape[1:] == list(self.shape) and shape[0] > 0,
            f'"shape" must be [N, {", ".join(map(str, self.shape))}]: images, channels, height and width.',
        )
        most = self.most_json_images if size is None else self.most_images
        expect(shape[0] <= most, f"Such a request can hold at most {most} images. Split it.", 413)
        layout = _TYPES[str(kind)]
        if size is None:
            expect(not binary, "Bytes follow the JSON, but the input has no binary_data_size.")
            values = _numbers(tensor.get("data"), shape, kind == "UINT8")
        else:
            expect("data" not in tensor, 'Give "data" or binary_data_size, and not both.')
            needed = math.prod(shape) * layout.itemsize
            expect(size == len(binary) == needed, f"This shape needs {needed} bytes, as binary_data_size and as data.")
            values = np.frombuffer(binary, layout)
        top = 255 if kind == "UINT8" else 1
        expect(values.min() >= 0 and values.max() <= top, f"{kind} pixels must lie in [0, {top}], and none be NaN.")
        return torch.from_numpy(values.astype(layout.type).reshape(shape))


def _numbers(data: Any, shape: list[int], whole: bool) -> Any:
    """Flat, or nested just as the shape says. NumPy alone would take text, and pixels nested in another order."""
    wrong = f'"data" must be {math.prod(shape)} {"whole " * whole}numbers, flat or nested as "shape" says.'
    expect(isinstance(data, list) and data, wrong)
    if isinstance(data[0], list):
        data = [data]
        for side in shape:
            expect(all(isinstance(part, list) and len(part) == side for part in data), wrong)
            data = list(chain.from_iterable(data))
    expect(len(data) == math.prod(shape) and set(map(type, data)) <= ({int} if whole else {int, float}), wrong)
    try:
        return np.array(data, np.float64)
    except OverflowError:
        raise Refusal(400, "A pixel is far out of range.") from None


def _wanted(request: dict[str, Any]) -> dict[str, bool]:
    outputs = request.get("outputs") or [{"name": name} for name in _OUTPUTS]
    known = _is_objects(outputs) and all(output.get("name") in tuple(_OUTPUTS) for output in outputs)
    expect(known, f'"outputs" must be a list of objects named {" or ".join(_OUTPUTS)}.')
    usual = _parameters(request).get("binary_data_output", False)
    wanted = {output["name"]: _parameters(output).get("binary_data", usual) for output in outputs}
    expect(all(type(binary) is bool for binary in wanted.values()), "binary_data must be true or false.")
    expect(not any(_parameters(one).get("classification") for one in outputs), "classification is not supported.")
    return wanted


def _parameters(holder: dict[str, Any]) -> dict[str, Any]:
    parameters = holder.get("parameters") or {}
    expect(isinstance(parameters, dict), '"parameters" must be an object.')
    return parameters


def _is_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(part, dict) for part in value)
