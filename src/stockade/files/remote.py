"""A model behind the URL of a `stockade serve`."""

import http.client
import json
import math
import os
import re
import time
from contextlib import closing
from typing import Any
from urllib.parse import quote, urlsplit

import numpy as np
import torch
from torch import Tensor

from stockade.core.errors import InputError, first_line, require
from stockade.core.model import Card
from stockade.files.folder import parse_framing

KEY_VARIABLE = "STOCKADE_API_KEY"
JSON_LENGTH = "Inference-Header-Content-Length"  # where it is given, binary tensors follow that many bytes of JSON
_MOST_BYTES, _SECONDS, _TRIES = 2**27, 600, 6
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def is_url(name: object) -> bool:
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))


class Remote:
    """`url` is the server's or its model's. The key is `api_key`, or else the variable STOCKADE_API_KEY.

    The key goes to that address alone: no redirect is followed, and no proxy is used.
    """

    shape: tuple[int, int, int]  # channels, height, width
    classes: int
    card: Card

    def __init__(self, url: str, api_key: str | None = None) -> None:
        # Checked before any message quotes it, and since reports record it.
        require(not re.search("[@?#]", url), f"A URL takes no password or query. Put the API key in {KEY_VARIABLE}.")
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            self._host = ""
        require(is_url(url) and self._host, f"{url} is no server's URL. Write it as in http://127.0.0.1:8000")
        self.url, self._secure = url, parts.scheme == "https"
        self._key = (api_key or os.environ.get(KEY_VARIABLE, "")).strip()
        require(re.fullmatch("[!-~]*", self._key), "The API key holds spaces or odd characters. Give the key alone.")
        self._path = parts.path.rstrip("/").removesuffix("/infer")
        try:
            if "/v2/models/" not in self._path:
                base = self._path.removesuffix("/v2") + "/v2"
                self._path = f"{base}/models/{quote(self._call(base)[0]['models'][0], safe='')}"
            self._describe(self._call(self._path)[0])
        except InputError:
            raise
        except _MALFORMED as error:
            raise InputError(f"{url} does not answer as stockade serve does. Check the URL.") from error

    def __repr__(self) -> str:
        return f"Remote({self.url!r})"

    def probabilities(self, pixels: Tensor) -> Tensor:
        """For any number of NCHW images, float in [0, 1] or uint8. A rejected image gets a row of zeros."""
        require(
            pixels.shape[1:] == self.shape,
            f"{self.url} takes images of {self.shape} (channels, height, width), not {tuple(pixels.shape[1:])}.",
        )
        parts = [self._infer(part.cpu()) for part in pixels.detach().split(self._most) if len(part)]
        return torch.cat([torch.zeros(0, self.classes), *parts]).to(pixels.device)

    def _describe(self, metadata: dict[str, Any]) -> None:
        (_, channels, height, width), details = metadata["inputs"][0]["shape"], metadata["parameters"]
        self.shape, self._most = (channels, height, width), details["max_images"]
        self.classes = next(one["shape"][1] for one in metadata["outputs"] if one["name"] == "probabilities")
        names = json.loads(details.get("class_names", "null"))
        counts = all(type(count) is int and count > 0 for count in (*self.shape, self.classes, self._most))
        if not counts or math.prod(self.shape) > _MOST_BYTES or (names and len(names) != self.classes):
            raise ValueError
        framing = parse_framing(
            {"size": [height, width], "crop": details.get("crop"), "interpolation": details["interpolation"]}
        )
        self.card = Card(channels=channels, framing=framing, class_names=tuple(map(str, names)) if names else None)

    def _infer(self, pixels: Tensor) -> Tensor:
        if pixels.dtype != torch.uint8:
            pixels = pixels.float()
            whole = (pixels * 255).round().to(torch.uint8)
            pixels = whole if torch.equal(whole / 255, pixels) else pixels  # a quarter of the bytes, and the same image
        kind, layout = ("UINT8", "u1") if pixels.dtype == torch.uint8 else ("FP32", "<f4")
        data = pixels.numpy().astype(layout, copy=False).tobytes()
        tensor = {"name": "images", "datatype": kind, "shape": pixels.shape}
        request = {
            "inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}],
            "outputs": [{"name": "probabilities", "parameters": {"binary_data": True}}],
        }
        try:
            binary = self._call(f"{self._path}/infer", json.dumps(request).encode(), data)[1]
            answers = torch.from_numpy(np.frombuffer(binary, "<f4").reshape(len(pixels), self.classes).astype("f4"))
        except InputError:
            raise
        except _MALFORMED as error:
            raise InputError(f"{self.url} sent an answer that cannot be read. Check the URL.") from error
        totals = answers.sum(1)
        valid = (answers >= 0).all() and (((totals - 1).abs() < 1e-2) | (totals == 0)).all()
        require(valid, f"{self.url} answered with values that are not probabilities. Check the URL.")
        return answers

    def _call(self, path: str, request: bytes | None = None, binary: bytes = b"") -> tuple[Any, bytes]:
        """The answer's JSON, and the bytes after it. A busy server is asked again."""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        if request is not None:
            headers |= {JSON_LENGTH: str(len(request)), "Content-Type": "application/octet-stream"}
        for attempt in range(_TRIES):
            time.sleep((2**attempt - 1) / 8)
            response, body = self._exchange(path, request and request + binary, headers)
            if response.status != 429:
                break
        if response.status != 200:
            raise InputError(self._refusal(response.status, body))
        length = int(response.headers.get(JSON_LENGTH, len(body)))
        return json.loads(body[:length]), body[length:]

    def _exchange(
        self, path: str, body: bytes | None, headers: dict[str, str]
    ) -> tuple[http.client.HTTPResponse, bytes]:
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        try:
            with closing(kind(self._host, self._port or kind.default_port, timeout=_SECONDS if body else 20)) as link:
                link.request("POST" if body else "GET", path, body, headers)
                response = link.getresponse()
                return response, response.read(_MOST_BYTES)
        except (OSError, http.client.HTTPException) as error:
            cause = self._quoted(first_line(error))
            raise InputError(f"{self.url} cannot be reached ({cause}). Is stockade serve running there?") from error

    def _refusal(self, status: int, body: bytes) -> str:
        if status == 401:
            cause = "refused the API key" if self._key else "needs an API key"
            return f"{self.url} {cause}. Put one of its keys in the environment variable {KEY_VARIABLE}."
        if 300 <= status < 400:
            return f"{self.url} redirects elsewhere, which is not followed. Give the server's own URL."
        try:
            reason = self._quoted(json.loads(body)["error"])
        except _MALFORMED:
            reason = "Check the URL."
        return f"{self.url} answered with status {status}. {reason}"

    def _quoted(self, text: str) -> str:
        """The server's words, fit for a terminal and a log."""
        return "".join(filter(str.isprintable, text.replace(self._key, "...") if self._key else text))[:300]
