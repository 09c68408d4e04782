import pytest

from payonce.asgi.sockets import session


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_an_object_is_parsed_in_each_json_encoding(encoding):
    assert session._parse_object('{"type": "a"}'.encode(encoding)) == {"type": "a"}


def test_an_object_after_whitespace_is_parsed():
    assert session._parse_object(b" \r\n\t" * 10 + b'{"type": "a"}') == {"type": "a"}


def test_raw_audio_is_not_decoded(monkeypatch):
    monkeypatch.setattr(session, "decode_request_json", lambda _: pytest.fail("raw was decoded"))
    assert session._parse_object(bytes(range(256))) == {}
