"""Servers for tests, all on loopback."""

import http.client
import json
import queue
import threading
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import stockade


@contextmanager
def serving(model, **options):
    """The URL of a server in another thread."""
    told = queue.Queue()

    def run():
        try:
            stockade.serve(model, port=0, ready=told.put, **options)
        except Exception as error:
            told.put(error)

    (thread := threading.Thread(target=run, daemon=True)).start()
    if isinstance(server := told.get(timeout=120), Exception):
        raise server
    try:
        yield server.url
    finally:
        server.stop()
        thread.join()


def call(url, body=None, headers=(), path="/v2/models/model/infer"):
    """The status, and the JSON."""
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=20)) as link:
        link.request("GET" if body is None else "POST", path, body, dict(headers))
        response = link.getresponse()
        return response.status, json.loads(response.read())


def request_for(pixels, **changes):
    kind = "FP32" if pixels.is_floating_point() else "UINT8"
    tensor = {"name": "images", "datatype": kind, "shape": list(pixels.shape), "data": pixels.flatten().tolist()}
    return {"inputs": [tensor | changes]}
