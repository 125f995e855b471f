import pytest
import torch
from lessons import CPU
from servers import call, request_for, serving
from toys import small_cnn

from stockade.serving.app import Room
from stockade.serving.batching import Batcher
from stockade.serving.protocol import Refusal


def answered(*shades, size=256):
    """By a model that raises on 0.5, gives NaN for 0.25 and rejects 1. Also the sizes of its batches."""
    sizes = []

    def model(pixels):
        sizes.append(len(shade := pixels.flatten()))
        assert not (shade == 0.5).any()
        return torch.stack([shade, 1 - shade], 1).masked_fill(shade[:, None] == 0.25, torch.nan), shade == 1

    batcher = Batcher(model, CPU, size, None)
    futures = [batcher.submit("ann", torch.full((1, 1, 1, 1), shade)) for shade in shades]
    while not futures[-1].done():
        batcher.step(0)
    return [
        one.exception().status if one.exception() else [part.tolist() for part in one.result()] for one in futures
    ], sizes


def test_waiting_requests_share_a_batch_and_a_rejected_image_gets_nothing():
    assert answered(0.75, 1.0, 0.0, size=2) == ([[[[0.75, 0.25]], [0]], [[[0, 0]], [-1]], [[[0, 1]], [1]]], [2, 1])


def test_one_bad_request_fails_no_other():
    assert answered(0.5, 0.0, 0.25)[0] == [500, [[[0, 1]], [1]], 422]


def test_the_queue_is_bounded_and_no_client_takes_it_all():
    room = Room(4)
    with room.taken("ann", 2):
        with pytest.raises(Refusal), room.taken("ann", 1):
            pass
        with room.taken("bob", 2), pytest.raises(Refusal), room.taken("eve", 1):
            pass
    assert room.held.total() == 0


def test_a_stalled_body_times_out(monkeypatch):
    monkeypatch.setattr("stockade.serving.app._BODY_SECONDS", 0.2)
    with serving(small_cnn(), size=8) as url:
        assert call(url, b"{", {"Content-Length": "100"})[0] == 408
        assert call(url, request_for(torch.zeros(1, 3, 8, 8)))[0] == 200
