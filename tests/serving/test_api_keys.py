import pytest

import stockade
from stockade.serving.api_keys import ApiKeys

KEY = "c2VjcmV0-9f_A.7+/x=="


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "keys").write_bytes(text.encode(encoding))
    return ApiKeys.read(tmp_path / "keys", 16)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (f"ann {KEY}", "ann"),
        (f"\ufeff# ours\r\n\r\n  ann:\t{KEY}  # since May\r\n", "ann"),
        (f"Zoë Smith: {KEY}\r", "Zoë Smith"),
        (f"ann={KEY}\n", "ann"),
        (f"Customer #1: {KEY}", "Customer #1"),
        (f'"ann","{KEY}",\n,,\n', "ann"),
        (f"ann@example.com;{KEY}", "ann@example.com"),
    ],
)
def test_typed_files_are_read(tmp_path, text, name):
    keys = read(tmp_path, text)
    assert [keys.client(key) for key in (KEY, KEY[:-1], "", name)] == [name, None, None, None]


def test_an_unnamed_key_keeps_its_name_through_edits_and_a_name_may_have_two_keys(tmp_path):
    name = read(tmp_path, KEY).client(KEY)
    keys = read(tmp_path, f"ann 1{KEY}\nann 2{KEY}\n{KEY}")
    assert [keys.client(start + KEY) for start in ("1", "2", "")] == ["ann", "ann", name]
    assert KEY[:6] not in name + repr(keys)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# none yet\n", "no keys"),
        ("name,key\n", "line 1: a key needs 16"),
        (f"{KEY} ann", "line 1"),
        (f"{KEY[:-2]} the-second-customer-of-ours", "looks like a key"),
        (f"ann {KEY}\nbob {KEY}", "line 2: this key"),
        ("Keys for the production-environment", "line 1"),
        (f"ann {KEY}é", "line 1"),
    ],
)
def test_mistakes_are_named_and_never_quoted(tmp_path, text, message):
    with pytest.raises(stockade.InputError, match=message) as caught:
        read(tmp_path, text)
    assert KEY[:8] not in str(caught.value)
