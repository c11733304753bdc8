"""`kimo templates apply`, with files as people write them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kimo.core.app_files import documents
from kimo.core.app_files.errors import InvalidFile
from tests.support.api import wsgi_handler
from tests.support.cli import Cli, serving
from tests.support.waiting import ROOT

SITE = {
    "name": "site",
    "env": {"WORD": "héllo 😀", "URL": "http://a/b"},
    "files": {"Makefile": "all:\n\techo #1\n"},
    "ports": [{"name": "web", "port": "8000"}],
}
YAML = """name: site
env:
  WORD: héllo 😀
  URL: http://a/b  # A comment.
files:
  Makefile: |
    all:
    \techo #1
ports:
  - name: web
    port: 8000
"""
LOOSE_JSON = r"""// A comment, with a " in it.
{
	"$schema": "x", name: 'site', /* Over
	two lines. */ "env": {"WORD":"h\u00e9llo \ud83d\ude00", URL: "http:\/\/a/b",},
	"files": {"Makefile": "all:\n\techo #1\n"},  # And another.
	"ports": [{"name": "web", "port": 8000},],
}"""
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))
MERGES = "".join(f"x-{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}, " for n in range(9))
MERGE_BOMB = f"{{x-0: &a0 {{}}, {MERGES} env: *a9}}"


@pytest.fixture
def kimo(api, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(wsgi_handler()) as url:
        yield Cli(url, api.key)


@pytest.fixture
def read(tmp_path):
    def fields(content):
        (file := tmp_path / "kimo.yaml").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return [document.fields for document in documents.read_all(str(file), list_key="templates")]

    return fields


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
def test_a_file_can_be_saved_anywhere(read, encoding, line_end):
    """This also fails if the undocumented `json.detect_encoding` changes."""
    for content in (YAML, LOOSE_JSON):
        assert read(content.replace("\n", line_end).encode(encoding)) == [SITE]


@pytest.mark.parametrize(
    "content",
    [
        YAML.replace("  ", "\t"),
        YAML.replace("name: site", "name:\tsite\t"),
        f"---\n{YAML}---\n",
        f"x-base: &base {{name: site}}\n{YAML.replace('name: site', '<<: *base')}",
        json.dumps([SITE], indent="\t"),
        json.dumps({"templates": [SITE]}),
    ],
    ids=["tabs", "after-colon", "dashes", "merge", "list", "under-a-key"],
)
def test_a_file_can_be_typed_loosely(read, content):
    assert read(content) == [SITE]


@pytest.mark.parametrize(
    "value",
    ["no", "on", "True", "1:30", "0755", "0x1F", "3.10", "1e3", "1_000", "2030-01-31", "~", "null", ""],
)
def test_a_variable_is_what_was_typed(read, value):
    assert read(f"env:\n  {value or 'A'}: {value}\ntier:\n") == [{"env": {value or "A": value}, "tier": None}]


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("name: a\nenv:\n  A: 1\n  A: 2\n", 4, "A is given twice, here and on line 3"),
        ('{"name": "a",\n "name": "b"}', 2, "name is given twice"),
        ("name: a\nenv:\n  A: 1\n\tB: 2\n", 4, "indented with a tab"),
        ("name: a\nenv:\n    A: 1\n  B: 2\n", 4, "indentation"),
        ("name: a\ncommand: echo a: b\n", 2, "quote a value"),
        ("name: a\ntier:2\nttl: 1h\n", 2, "write `name: value`"),
        ('name: a\ncommand: "echo\nttl: 1h\n', 2, "A quote is not closed"),
        ("name: a\nenv:\n  COLOUR: #fff\n", 3, "in quotes"),
        ("name: a\nenv:\n  PASSWORD: !abc\n", 3, "in quotes"),
        ("name: a\nenv:\n  PASSWORD: &abc\n", 3, "in quotes"),
        ("name: a\nenv:\n  GLOB: *txt\n", 3, "in quotes"),
        ("name: a\nenv:\n  A: {{ b }}\n", 3, "in quotes"),
        ("name: !!python/object/apply:os.getpid []\n", 1, "Kimo has none"),
        ("name: a\nenv: &loop\n  A: *loop\n", 3, "nested more than 16"),
        ("name: a\n# \x07\n", 2, "U+0007"),
        ("name: a\nenv:\n  A: é\n".encode("cp1252"), 3, "Save the file as UTF-8"),
        ('{"name": "a"\n "tier": 1}', 2, "missing comma"),
        ('{"name": "a",\n "env": {"A": "b"}\n', 2, "missing comma or bracket"),
        ('{"name": "a",\n "context": "C:\\Users"}', 2, "backslash"),
        ('{"name": "a",\n "command": "one\ntwo"}', 2, "is not closed"),
        ("{name: 'a',\n command: echo'}", 2, "is not closed"),
        ('{"name": "a",\n\xa0"tier": 1}', 2, "no-break space"),
        ("- name: a\n- just words\n", 2, "must be fields"),
        ("name: a\nenv:\n\xa0\xa0A: 1\n", 3, "no-break space"),
        ("name: a\ntier:\xa01\nttl: 1h\n", 2, "no-break space"),
        ("```yaml\nname: a\n```\n", 1, "code fence"),
        ('name: a\ncommand: "a\\0"\n', 2, "NUL"),
        ("name: a\nenv: &loop\n  <<: *loop\n", 3, "nested more than 16"),
        ("name: a\nenv:\n  <<: text\n", 3, "must be fields"),
        ("templates: []\nname: a\n", 2, "beside `templates`"),
        pytest.param(BOMB, 1, "aliases written out", id="bomb"),
        pytest.param(MERGE_BOMB, 1, "aliases written out", id="merge-bomb"),
        pytest.param("[" * 100_000, 1, "nest", id="very-deep"),
        pytest.param("[" * 17 + "[]" + "]" * 17, 1, "nested more than 16", id="deep"),
    ],
)
def test_an_error_is_named_with_its_line(read, content, line, cause):
    with pytest.raises(InvalidFile) as caught:
        read(content)
    assert cause in caught.value.message
    assert f"kimo.yaml, line {line}: " in caught.value.message


@settings(max_examples=60, deadline=None, database=None, derandomize=True)
@given(
    st.dictionaries(st.text(max_size=20), st.text(st.characters(codec="utf-8", min_codepoint=1))),
    st.booleans(),
)
def test_strict_json_means_what_it_does_to_any_parser(tmp_path_factory, values, ensure_ascii):
    values = {key.replace("\0", ""): value for key, value in values.items()}
    file = tmp_path_factory.getbasetemp() / "strict.json"
    file.write_text(json.dumps({"env": values}, ensure_ascii=ensure_ascii))
    assert documents.read_one(str(file)).fields == {"env": values}


def test_only_what_has_changed_gets_a_version(kimo, api, tmp_path):
    (tmp_path / "kimo.yaml").write_text(f"{YAML}---\nname: second\negress: no\nports: [80]\nenv: [A=0755]\n")
    first, second = kimo.json("templates", "apply")
    assert (first["files"], first["ports"][0]["port"], first["changed"]) == (SITE["files"], 8000, True)
    assert (second["egress"], second["ports"][0]["port"], second["env"]) == (False, 80, {"A": "0755"})
    shown = kimo("templates", "apply", "-f", "-", stdin=f"{YAML}---\nname: second\n").stdout
    assert [row.split()[1:3] for row in shown.splitlines()[1:]] == [["site", "unchanged"], ["second", "new"]]
    assert api.read("templates/second")["env"] == {}


def test_the_servers_errors_are_put_at_their_lines(kimo, api, tmp_path):
    (tmp_path / "a.yaml").write_text(
        "name: good\n---\nname: b\nports:\n- port: 80\n- name: x\n  port: y\nttl: soon\n"
    )
    result = kimo("templates", "apply", "a.yaml", code=1)
    assert "a.yaml, line 7: ports.1.port: A valid integer" in result.stderr
    assert "a.yaml, line 8: ttl: " in result.stderr
    assert "good" in result.stdout
    (tmp_path / "b.json").write_text('{\n"name": "b",\n"comand": "x"}')
    assert "line 3: comand: Unknown field. Did you mean command?" in kimo.error(
        "templates", "apply", "b.json"
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name: a\n---\nname: A\n", "line 3: name: a is defined twice"),
        ("name: a\n---\nname: b\nfiles:\n- gone.py\n", "line 5: files.0: There is no file"),
        ("name: a\nenv_file: gone\n", "line 2: env_file: There is no file"),
        ("name: a\ncontext: .\n", "line 2: context: It has no Containerfile"),
        ("# Nothing.\n", "defines nothing"),
    ],
)
def test_nothing_is_sent_from_a_file_with_an_error(kimo, api, tmp_path, content, message):
    (tmp_path / "kimo.yaml").write_text(content)
    before = api.all("templates")
    assert message in kimo.error("templates", "apply")
    assert api.all("templates") == before


def test_paths_begin_at_the_file(kimo, tmp_path):
    for name in ("app/main.py", "app/static/a.css", "app/static/__pycache__/x", "app/Dockerfile"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "app/kimo.yaml").write_text("- files: [main.py, .\\static]\n- files: static\n- context: .\n")
    listed, whole, built = kimo.json("templates", "apply", "app", "--dry-run")
    assert listed["files"] == {"main.py": "app/main.py", "static/a.css": "app/static/a.css"}
    assert whole["files"] == {"a.css": "app/static/a.css"}
    assert built["containerfile"] == "app/Dockerfile"
    example = kimo.json("templates", "apply", ROOT / "examples/notes/kimo.yaml")
    assert example["files"] == {"app.py": (ROOT / "examples/notes/app.py").read_text()}


def test_a_missing_space_and_curly_quotes_are_named_and_ports_need_no_list():
    def read(text, code):
        return Cli()("templates", "apply", "-", "--dry-run", stdin=text, code=code).output

    assert "write `name: value`" in read("name:site\n\ncommand: x\n", 1)
    assert "line 2: A curly quote" in read("name: site\ncommand: \u201cecho hi\u201d\n", 1)
    assert json.loads(read("ports: 80, 81", 0)) == [{"ports": [{"port": "80"}, {"port": "81"}]}]
