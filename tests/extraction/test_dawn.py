import hmac

import pytest
import torch
from guarding import DATA, context_of, victim
from toys import small_cnn

import stockade
from stockade.core.guarded import State
from stockade.core.keys import Key
from stockade.extraction.dawn import Dawn, marks

pytestmark = pytest.mark.filterwarnings("ignore::stockade.StockadeWarning")

KEY = Key(bytes(range(32)))
DRAWS = torch.Generator().manual_seed(0)
IMAGES = torch.randint(256, (20_000, 3, 2, 2), generator=DRAWS, dtype=torch.uint8)
ANSWERS = ((IMAGES.flatten(1) / 255 - 0.5) @ torch.randn(12, 5, generator=DRAWS)).softmax(1)


def respond(pixels, answers, key=KEY, rate=0.05):
    return Dawn(rate=rate).respond(pixels, answers, context_of(state=State(key=key.tensor)))


def test_a_keyed_share_is_answered_wrongly_and_a_copy_repeats_it():
    given, own = respond(IMAGES / 255, ANSWERS), ANSWERS.argmax(1)
    marked, wrong = marks(KEY, IMAGES, own, 5, 0.05)
    assert 900 <= marked.sum() <= 1100
    assert torch.equal(given.argmax(1) != own, marked)
    assert torch.equal(given[~marked], ANSWERS[~marked])
    assert torch.allclose(given.sort(1).values, ANSWERS.sort(1).values, atol=1e-5)  # a swap, so nothing stands out
    nearest = torch.cdist(IMAGES[marked].flatten(1).float(), IMAGES.flatten(1).float()).argmin(1)
    assert torch.equal(given.argmax(1)[nearest], wrong[marked])
    assert not (own == wrong).any()


def test_wrong_labels_are_uniform_among_the_marked_as_the_null_hypothesis_needs():
    marked, wrong = marks(KEY, IMAGES, torch.full((len(IMAGES),), 2), 5, 0.2)
    shares = wrong[marked].bincount() / marked.sum()
    assert torch.allclose(shares, torch.tensor([0.25, 0.25, 0, 0.25, 0.25]), atol=0.025)


def test_the_rule_is_the_published_one_and_never_changes():
    for image in IMAGES[:40]:
        digest = hmac.digest(KEY.secret, b"dawn\0" + bytes(image.flatten().tolist()), "sha256")
        marked, wrong = marks(KEY, image[None], torch.tensor([3]), 10, 0.5)
        assert (marked.item(), wrong.item()) == (digest[0] < 128, (4 + int(digest[16:].hex(), 16) % 9) % 10)


def test_repeats_agree_whatever_the_batch_the_layout_or_changes_under_8_bits():
    pixels, order = IMAGES[:500] / 255, torch.randperm(500, generator=DRAWS)[:300]
    again = (pixels[order] + 0.001).clamp(0, 1).contiguous(memory_format=torch.channels_last)
    assert torch.equal(respond(pixels, ANSWERS[:500])[order], respond(again, ANSWERS[order]))
    assert not torch.equal(respond(pixels, ANSWERS[:500]), respond(pixels, ANSWERS[:500], Key(bytes(32))))


@pytest.mark.parametrize("answer", [[0.5, 0.5, 0, 0], [0, 0, 1.0, 0], [0.25] * 4])
def test_the_keyed_label_wins_over_ties_and_zeros(answer):
    answers = torch.tensor(answer).repeat(200, 1)
    given = respond(IMAGES[:200] / 255, answers, rate=0.5)
    marked, wrong = marks(KEY, IMAGES[:200], answers.argmax(1), 4, 0.5)
    assert torch.equal(given.argmax(1)[marked], wrong[marked])
    assert torch.allclose(given.sum(1), torch.ones(200))


def test_only_answered_marked_queries_become_evidence():
    labels = respond(IMAGES[:400] / 255, ANSWERS[:400]).argmax(1)
    marked = labels != ANSWERS[:400].argmax(1)
    labels[:200], marked[:200] = -1, False
    (found,) = Dawn(rate=0.05).watch(State(key=KEY.tensor), 5).see("ann", IMAGES[:400] / 255, labels)
    assert torch.equal(found.images, IMAGES[:400][marked])
    assert torch.equal(found.labels, labels[marked])


def test_the_key_is_not_the_seeds_and_one_dawn_is_enough():
    keys = [
        stockade.guard(small_cnn(classes=3), DATA, method="dawn", audited=0).model.guards[0].state.key for _ in "ab"
    ]
    assert not torch.equal(*keys)
    with pytest.raises(stockade.InputError, match="once"):
        stockade.guard(small_cnn(classes=3), DATA, method=["dawn", "dawn"], audited=0)


def test_force_never_replaces_the_only_copy_of_a_key(tmp_path):
    first = stockade.guard(victim(), DATA, method="dawn", out=tmp_path).model
    with pytest.raises(stockade.InputError, match="only key"):
        stockade.guard(victim(), DATA, method="top-k", out=tmp_path, force=True)
    assert stockade.load(tmp_path / "model").digest() == first.digest()


def test_an_earlier_marks_key_is_no_copy_of_dawns(tmp_path):
    stockade.mark(victim(), DATA, method="dawn", out=tmp_path)
    stockade.guard(victim(), DATA, method="dawn", out=tmp_path, force=True)  # mark's key file stays, and is another key
    with pytest.raises(stockade.InputError, match="only key"):
        stockade.guard(victim(), DATA, method="top-k", out=tmp_path, force=True)
