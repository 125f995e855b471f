"""The routes, who may call them, and how much may wait."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from stockade.files.remote import JSON_LENGTH
from stockade.serving.addresses import is_loopback
from stockade.serving.api_keys import ApiKeys
from stockade.serving.batching import Batcher
from stockade.serving.protocol import Refusal, Signature, expect

ANONYMOUS = "anonymous"
_BODY_SECONDS = 30
_ROOM, _LEAST = 2**29, 2**20  # bytes of all requests in hand, and what the smallest counts as
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Room:
    """Bounds the requests in hand, from their first byte to their answer. No client gets more than half."""

    def __init__(self, size: int) -> None:
        self.size, self.held = size, Counter[str]()

    @contextmanager
    def taken(self, client: str, size: int) -> Iterator[None]:
        fits = self.held.total() + size <= self.size and self.held[client] + size <= self.size // 2
        expect(fits, "Too many requests are waiting. Try again shortly.", 429)
        self.held[client] += size
        try:
            yield
        finally:
            self.held[client] -= size


def make_app(signature: Signature, batcher: Batcher, keys: ApiKeys | None) -> FastAPI:
    app, room = FastAPI(openapi_url=None, redirect_slashes=False), Room(max(_ROOM, 2 * signature.most_bytes))

    def admit(request: Request) -> str:
        client = _client(request, keys)
        name = request.path_params.get("name", signature.name)
        expect(name == signature.name, f"There is no such model. This server has: {signature.name}.", 404)
        return client

    def readiness(**more: str) -> Response:
        return JSONResponse(more | {"ready": batcher.ready}, 200 if batcher.ready else 503)

    @app.exception_handler(Refusal)
    async def refused(_: Request, error: Refusal) -> Response:
        return JSONResponse({"error": str(error)}, error.status, _HEADERS.get(error.status))

    @app.exception_handler(HTTPException)
    async def unknown(_: Request, error: HTTPException) -> Response:
        return JSONResponse({"error": f"{error.detail}."}, error.status_code, error.headers)

    @app.exception_handler(Exception)
    async def broken(_: Request, error: Exception) -> Response:
        return JSONResponse({"error": "An internal error. The server's log says why."}, 500)

    @app.post("/v2/models/{name}/infer")
    async def infer(request: Request) -> Response:
        client, most = admit(request), signature.most_bytes
        expect(request.headers.get("content-encoding", "identity") == "identity", "Send it uncompressed.", 415)
        declared = None if "transfer-encoding" in request.headers else _length(request, "Content-Length")
        expect((declared or 0) <= most, _too_large(most), 413)
        with room.taken(client, max(most if declared is None else declared, _LEAST)):
            query = signature.read(await _body(request, most), _length(request, JSON_LENGTH))
            body, length = signature.write(query, *await asyncio.wrap_future(batcher.submit(client, query.images)))
        if length is None:
            return Response(body, media_type="application/json")
        return Response(body, headers={JSON_LENGTH: str(length)}, media_type="application/octet-stream")

    @app.get("/v2/health/live")
    async def live() -> dict[str, bool]:
        return {"live": True}

    @app.get("/v2/health/ready")
    async def ready() -> Response:
        return readiness()

    @app.get("/v2")
    async def server_metadata(request: Request) -> dict[str, Any]:
        admit(request)
        described = {"name": "stockade", "version": signature.version, "extensions": ["binary_tensor_data"]}
        return described | {"models": [signature.name]}

    @app.get("/v2/models/{name}")
    async def model_metadata(request: Request) -> dict[str, Any]:
        admit(request)
        return signature.metadata()

    @app.get("/v2/models/{name}/ready")
    async def model_ready(request: Request) -> Response:
        admit(request)
        return readiness(name=signature.name)

    return app


def _client(request: Request, keys: ApiKeys | None) -> str:
    if keys is None:
        # Or a web page, by pointing its own name at 127.0.0.1, could query the model through a browser here.
        host = re.sub(r":[0-9]*$", "", request.headers.get("host", "localhost")).strip("[]")
        expect(is_loopback(host), "Without API keys, the server answers only to localhost.", 403)
        return ANONYMOUS
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    client = keys.client((key if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")).strip())
    if client is None:
        raise Refusal(401, "Send a valid API key, as in Authorization: Bearer KEY")
    return client


def _length(request: Request, header: str) -> int | None:
    text = request.headers.get(header)
    expect(text is None or re.fullmatch("[0-9]{1,20}", text), f"{header} must be a number of bytes.")
    return None if text is None else int(text)


def _too_large(most: int) -> str:
    return f"A request can hold at most {most} bytes. Split it."


async def _body(request: Request, most: int) -> bytes:
    """Counted as it comes, since a chunked body declares no size."""
    chunks, size = [], 0
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                expect((size := size + len(chunk)) <= most, _too_large(most), 413)
                chunks.append(chunk)
    except TimeoutError, ClientDisconnect:
        raise Refusal(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
    return b"".join(chunks)
