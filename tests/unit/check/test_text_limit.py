import pytest
from swift.template import Template

from swift_ext.data.text_limit import check_text
from tests.samples import refused
from tests.support import chat


def test_text_is_counted_in_bytes_at_any_depth():
    parts = "ab", None, [{"k": ("字", 7)}]
    check_text(*parts, limit=6)
    with refused("too_long", "6 bytes", "SWIFT_EXT_MAX_TEXT_MB"):
        check_text(*parts, limit=5)


def test_the_checker_names_a_huge_row_without_tokenizing_it(check, monkeypatch):
    tokenize = Template._tokenize

    def only_short_texts(self, text, **options):
        return tokenize(self, text, **options) if len(text) < 10_000 else pytest.fail("tokenized")

    monkeypatch.setattr(Template, "_tokenize", only_short_texts)
    found = check([chat("Hello.", "Yes."), chat("a " * 1_100_000, "Yes.")])
    assert [(line, cause) for line, _, cause in found.named] == [(2, "too_long")]
    assert "SWIFT_EXT_MAX_TEXT_MB" in found.out
    found = check([chat("Hello.", "Yes."), chat("a " * 600, "Yes.")], env={"SWIFT_EXT_MAX_TEXT_MB": 0.001})
    assert [(line, cause) for line, _, cause in found.named] == [(2, "too_long")]
