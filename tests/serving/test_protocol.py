import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from servers import call, request_for, serving
from toys import labelled_by, small_cnn

import stockade
from stockade.commands.inputs import open_images
from stockade.files.remote import JSON_LENGTH, Remote, is_url

MODEL = small_cnn()
PIXELS, LABELS = labelled_by(MODEL, 600)
EXPECTED = MODEL(PIXELS).softmax(1).detach()
ONE = PIXELS[:1]


@pytest.fixture(scope="module")
def url():
    with serving(MODEL, size=8, classes=list("abcdé")) as url:
        yield url


def in_binary(data, **changes):
    request = request_for(ONE, **{"parameters": {"binary_data_size": len(data)}} | changes)
    del request["inputs"][0]["data"]
    return (text := json.dumps(request).encode()) + data, {JSON_LENGTH: str(len(text))}


def test_health_and_metadata(url):
    for path in ("health/live", "health/ready", "models/model/ready"):
        assert call(url, path=f"/v2/{path}")[0] == 200
    assert call(url, path="/v2")[1]["extensions"] == ["binary_tensor_data"]
    assert call(url, path="/v2/models/model")[1]["inputs"][0]["shape"] == [-1, 3, 8, 8]
    for path, status in {"/v2/models/other": 404, "/docs": 404, "/v2/models/model/infer": 405}.items():
        found, answer = call(url, path=path)
        assert (found, list(answer)) == (status, ["error"])


def test_every_way_of_sending_an_image_gets_the_models_answer(url):
    for request in (
        (request_for(ONE),),
        (request_for(ONE, data=ONE.tolist()),),
        (request_for((ONE * 255).round().byte()),),
        in_binary(ONE.numpy().tobytes()),
        (iter([json.dumps(request_for(ONE)).encode()]),),
    ):
        probabilities, label = call(url, *request)[1]["outputs"]
        assert probabilities["data"] == pytest.approx(EXPECTED[0].tolist(), abs=1e-5)
        assert label == {"name": "label", "datatype": "INT64", "shape": [1], "data": [LABELS[0]]}
    answer = call(url, request_for(ONE) | {"id": "7", "outputs": [{"name": "label"}]})[1]
    assert (answer["id"], answer["model_name"], len(answer["outputs"])) == ("7", "model", 1)


BAD = {
    "not json": (400, b"{"),
    "not text": (400, b"\xff\xfe\xfd"),
    "not an object": (400, b"[]"),
    "deep": (400, b"[" * 20_000),
    "no inputs": (400, {"inputs": [1]}),
    "channels last": (400, request_for(ONE.permute(0, 2, 3, 1))),
    "nested channels last": (400, request_for(ONE, data=ONE.permute(0, 2, 3, 1).tolist())),
    "no images": (400, request_for(ONE[:0])),
    "short": (400, request_for(ONE, data=[0.5])),
    "nan": (400, request_for(ONE * torch.nan)),
    "to 255": (400, request_for(ONE * 255)),
    "negative": (400, request_for(-ONE)),
    "fractions as bytes": (400, request_for(ONE, datatype="UINT8")),
    "over a byte": (400, request_for(ONE, datatype="UINT8", data=[256] * 192)),
    "text": (400, request_for(ONE, data=["0.5"] * 192)),
    "huge number": (400, request_for(ONE, data=[10**400] * 192)),
    "datatype": (400, request_for(ONE, datatype=["FP32"])),
    "output": (400, request_for(ONE) | {"outputs": [{"name": ["logits"]}]}),
    "huge shape": (413, request_for(ONE, shape=[10**18, 3, 8, 8])),
    "many lists": (413, b"[" + b"[]," * 100_000 + b"0]"),
    "huge length": (413, b"", {"Content-Length": str(10**15)}),
    "huge chunks": (413, [b" " * 2**20] * 2),
    "binary nan": (400, *in_binary(b"\xff" * 768)),
    "binary short": (400, *in_binary(b"\0" * 764)),
    "binary size": (400, *in_binary(b"\0" * 768, parameters={"binary_data_size": 10**18})),
    "json length": (400, b"{}", {JSON_LENGTH: "-1"}),
    "compressed": (415, b"x", {"Content-Encoding": "gzip"}),
    "foreign page": (403, request_for(ONE), {"Host": "example.invalid"}),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_requests_are_refused(url, case):
    status, answer = call(url, *BAD[case][1:])
    assert (status, list(answer)) == (BAD[case][0], ["error"])


def test_concurrent_clients_each_get_their_own_answers(url):
    remote = Remote(url)
    with ThreadPoolExecutor(32) as pool:
        assert torch.allclose(torch.cat(list(pool.map(remote.probabilities, PIXELS.split(7)))), EXPECTED, atol=1e-5)


def test_remote_splits_and_keeps_pixels_off_the_8_bit_grid(url):
    remote, shifted = Remote(f"{url}/v2/models/model/"), PIXELS * 0.998
    assert torch.allclose(remote.probabilities(shifted), MODEL(shifted).softmax(1), atol=1e-5)
    assert remote.probabilities(PIXELS[:0]).shape == (0, 5)
    images = open_images((torch.rand(2, 3, 16, 16), ["é", "b"]), {}, 0, remote.card, remote.classes)
    assert (images.shape, images.labels.tolist()) == (remote.shape, [4, 1])
    for pixels, message in ((ONE[:, :1], "takes images of"), (ONE + 1, "must lie in")):
        with pytest.raises(stockade.InputError, match=message):
            remote.probabilities(pixels)


def test_remote_follows_no_redirect_and_names_its_trouble():
    asked = []

    class Mock(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(307 if "moved" in self.path else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Mock) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        own = f"http://127.0.0.1:{mock.server_port}"
        for address, message in {
            f"{own}/moved": "redirects",
            own: "does not answer as",
            own.replace("http", "https"): "cannot be reached",
            own.replace("//", "//me:hunter2@"): "no password",
            "http://": "no server's URL",
        }.items():
            with pytest.raises(stockade.InputError, match=message) as caught:
                Remote(address)
            assert "hunter2" not in str(caught.value)
        mock.shutdown()
    assert asked == ["/moved/v2", "/v2"]
    assert [is_url(name) for name in (own, "timm/resnet18", MODEL)] == [True, False, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "--api-keys"),
        ({"host": "::"}, "--api-keys"),
        ({"host": ""}, "--api-keys"),
        ({"host": "127.0.0.1.example.invalid"}, "--api-keys"),
        ({"port": 70_000}, "--port"),
        ({"name": "a/b"}, "--name"),
        ({}, "--size"),
        ({"size": 8, "classes": ["a"]}, "--classes"),
    ],
)
def test_bad_options_are_refused_before_listening(monkeypatch, options, message):
    monkeypatch.setattr("stockade.commands.serving.listen", lambda *_: pytest.fail("It listened."))
    with pytest.raises(stockade.InputError, match=message):
        stockade.serve(MODEL, **options)


def test_a_taken_port_and_a_missing_extra_are_explained(url, monkeypatch):
    with pytest.raises(stockade.InputError, match="another --port"):
        stockade.serve(MODEL, size=8, port=int(url.rpartition(":")[2]), ready=lambda server: server.stop())
    monkeypatch.delitem(sys.modules, "stockade.serving.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(stockade.InputError, match=r"pip install .fastapi>="):
        stockade.serve(MODEL, size=8, port=0)


def test_beyond_loopback_keys_must_be_long(monkeypatch, tmp_path):
    monkeypatch.setattr("stockade.commands.serving.listen", lambda *_: pytest.fail("It listened."))
    (tmp_path / "keys").write_text("ann: 0123456789")
    with pytest.raises(stockade.InputError, match="16 or more"):
        stockade.serve(MODEL, size=8, host="0.0.0.0", api_keys=tmp_path / "keys")
