"""What is hidden from messages, and what is left alone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swift_ext import RowError, SetupError, redaction
from swift_ext.redaction import redact, redact_urls


@pytest.fixture(autouse=True)
def _nothing_is_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_secrets", {})


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Get https://me:p@ss@host/a.png?X-Amz-Signature=1&b=2.", "Get https://host/a.png?<hidden>."),
        ("retries exceeded with url: /a b.png?sig=abc (Caused", "retries exceeded with url: /a b.png?<hidden> (Caused"),
        ("['s3://id:key@bucket/a?abc', 'b']", "['s3://bucket/a?<hidden>', 'b']"),
        ("Looked for /work/ftp:/me:pw@host/a.png?t=1", "Looked for /work/ftp:/host/a.png?<hidden>"),
        ("What? Is a/why?.png from me@example.com?", "What? Is a/why?.png from me@example.com?"),
    ],
)
def test_a_url_loses_its_credentials_and_other_text_stays(text, shown):
    assert redact(text) == redact(shown) == shown
    assert RowError("cause", text).detail == str(SetupError(text)) == shown


@given(st.text("abcXYZ019%-_.~+/=&'", max_size=30), st.sampled_from(["{}", "'{}'", '"{}".', "({})", "at {}, and"]))
def test_no_signature_survives(noise, around):
    assert "SIGNED" not in redact(around.format(f"https://host/a.png?{noise}SIGNED{noise}"))


def test_secrets_are_known_by_their_flag_or_variable():
    redaction.remember_words(["--api-key=key", "--hub_token", 'long"secret', "--dataset", "https://h/a?sig=12345"])
    redaction.remember({"ENV": {"HF_TOKEN": "hf_abcdefgh", "IMAGE_MAX_TOKEN_NUM": 12345678}, "metric_key": "accuracy"})
    text = 'api_key=\'key\' --api-key=key, the key "long\\"secret" hf_abcdefgh 12345678 accuracy a?sig=12345 b?q=1'
    assert redaction.hide_secrets(text) == (
        "api_key='<hidden>' --api-key=<hidden>, the key \"<hidden>\" <hidden> 12345678 accuracy a?<hidden> b?q=1"
    )


def test_a_rows_media_is_redacted_and_its_conversation_is_not():
    url, shown = "https://host/a.png?sig=1", "https://host/a.png?<hidden>"

    def row(media):
        parts = [{"type": "image_url", "image_url": {"url": media}}, {"type": "text", "text": url}]
        return {"messages": [{"content": parts}, {"content": url}], "videos": [[media]], "note": f"See {url}"}

    assert redact_urls(row(url)) == row(shown)
