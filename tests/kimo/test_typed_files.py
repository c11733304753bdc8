"""Definitions and variables that are typed in a browser, and come with no folder."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from environments.catalog.serializers import TemplateInput
from kimo.core.api.errors import to_invalid
from kimo.core.app_files import definitions, documents, env_files
from kimo.core.app_files.errors import InvalidFile

AWKWARD = st.sampled_from([*"\n\r\t \\\"'#$:-|&!{\x85\xa0\u2028\u201c\ufeffa", "null", "<<", "---"])
TEXT = st.lists(AWKWARD | st.characters(codec="utf-8", exclude_characters="\0"), max_size=8).map("".join)


def expand(text):
    return definitions.expand_typed(documents.parse_one(text, "Definition", list_key="templates"))


def test_the_short_forms_are_expanded():
    text = "\ufefftemplates:\r\n- name: a\r\n  ports: 80, 81\r\n  env: [A=b=c]\r\n  containerfile: FROM b"
    ports = [{"port": "80"}, {"port": "81"}]
    assert expand(text) == {"name": "a", "ports": ports, "env": {"A": "b=c"}, "containerfile": "FROM b"}


@pytest.mark.parametrize(
    "field", ["files: {}", "files: [{}]", "context: {}", "containerfile: {}", "env_file: {}"]
)
@pytest.mark.parametrize("path", [".", "Dockerfile", "/missing"])
def test_a_path_is_refused_whether_or_not_the_server_has_it(tmp_path, monkeypatch, field, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Dockerfile").write_text("FROM a")
    with pytest.raises(InvalidFile, match=r"Definition, line 2: .* no files come with this text"):
        expand("name: a\n" + field.format(path))


def test_the_servers_variables_are_not_read():
    assert expand("env: {A: $PATH}") == {"env": {"A": "$PATH"}}
    with pytest.raises(InvalidFile, match="Write NAME=value"):
        expand("env: [PATH]")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" ", "defines nothing"),
        ("a: 1\n---\nb: 2", "line 3: Only one"),
        ("a: 1\nb: \ud800", "line 2: This is not"),
    ],
    ids=["empty", "two", "surrogate"],
)
def test_text_must_be_one_definition(text, message):
    with pytest.raises(InvalidFile, match=message):
        documents.parse_one(text, "Definition")


def test_a_serializers_errors_get_their_lines_in_either_form():
    document = documents.parse_one("name: a\nports:\n- 80\n- web\nservices:\n- name: db", "Definition")
    serializer = TemplateInput(data=definitions.expand_typed(document))
    assert not serializer.is_valid()
    expected = [
        "Definition, line 4: ports.1.port: A valid integer is required.",
        "Definition, line 6: services.0: A service needs an `image` or a `command`.",
    ]
    assert document.explain(serializer.errors) == expected
    assert document.explain(to_invalid(serializer.errors).fields) == expected


@settings(max_examples=200, deadline=None)
@given(st.dictionaries(TEXT, TEXT, max_size=3), TEXT)
def test_yaml_is_read_back_as_it_was_written(files, text):
    fields = {"command": [text], "files": files, "image": None, "setup": text}
    assert documents.parse_one(documents.to_yaml(fields), "Definition").fields == fields


def test_yaml_shows_a_script_as_a_block():
    assert documents.to_yaml({"setup": "é\nb\n", "tier": 2}) == "setup: |\n  é\n  b\ntier: 2\n"


@settings(max_examples=200, deadline=None)
@given(st.dictionaries(st.sampled_from(["A", "b_1", "HOST", "export"]), TEXT))
def test_variables_are_read_back_as_they_were_written(variables):
    text = env_files.format_variables(variables).replace("\n", "\r\n")  # A browser sends CRLF.
    assert env_files.parse_variables(text, "Variables") == variables
