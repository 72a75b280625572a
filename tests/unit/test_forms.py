"""A form that cannot be compiled is a clear error, with no model."""

import json

import pytest

from swift_ext import SetupError, cli
from swift_ext.forms import MOST_CHOICES, MOST_GRAMMAR_BYTES, ReplyForm, read_schema
from tests.forms import SCHEMA


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"type": "array", "uniqueItems": true}', 'compiled: Unimplemented keys: \\["uniqueItems"\\]\\. Remove'),
        ('{"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}', "uniqueItems"),
        ('{"type": "integer", "minimum": 5, "maximum": 1}', "Unsatisfiable"),
        ('{"$ref": "other.json"}', "other.json"),
        ('{"total": 12.5}', "is no JSON Schema"),
        ("[]", "is no JSON Schema"),
        ('{"type": ', "cannot be read as JSON"),
        ('{"items": ' * 5000, "nested"),
        (" " * MOST_GRAMMAR_BYTES + "{}", "longer than"),
    ],
    ids=range(9),
)
def test_a_bad_schema_names_its_file_and_its_fault(tmp_path, content, cause):
    (tmp_path / "form.json").write_text(content)
    with pytest.raises(SetupError, match=f"form.json.*{cause}"):
        ReplyForm.of_flags([], tmp_path / "form.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", [SCHEMA, {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}])
def test_a_schema_is_read_as_people_save_it(tmp_path, content, encoding):
    (tmp_path / "form.json").write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)
    assert read_schema(tmp_path / "form.json") == SCHEMA


@pytest.mark.parametrize("choices", [["a,b"], ["a", " a"], ["a", ""], list(map(str, range(MOST_CHOICES + 1)))])
def test_choices_are_several_and_differ(choices):
    with pytest.raises(SetupError, match="--choices"):
        ReplyForm.of_flags(choices, None)


def test_a_pattern_that_no_automaton_can_follow_is_refused():
    with pytest.raises(SetupError, match="structured_outputs_regex cannot be compiled.*look-around"):
        ReplyForm.of_regex("(?<=a)b")


@pytest.mark.parametrize("words", [["infer"], ["score", "--dataset", "a.jsonl"], ["label", "a.jsonl"]])
def test_each_command_stops_before_it_looks_for_the_model(words, capsys):
    assert cli.main([*words, "--model", "/no/model", "--schema", "absent.json"]) == 2
    assert "--schema absent.json cannot be read" in capsys.readouterr().err
