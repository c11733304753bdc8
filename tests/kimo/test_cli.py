"""The commands for objects, against the API in this process."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import click
import pytest
from drf_spectacular.generators import SchemaGenerator

from kimo import cli
from kimo.cli import cleanup, client, progress, resources, runs, text, waiting
from kimo.cli.errors import OutageError
from kimo.cli.kinds import KINDS
from tests.support.api import wsgi_handler
from tests.support.cli import Cli, serving
from tests.support.waiting import ROOT, eventually, free_port

HOSTILE = "[red]\x1b]0;owned\x07\x9b2J\u202e"


@pytest.fixture
def kimo(staff):
    with serving(wsgi_handler()) as url:
        yield Cli(url, staff.key)


def test_the_table_of_kinds_agrees_with_the_schema():
    schema = SchemaGenerator().get_schema(public=True)

    def operation(method, path):
        return schema["paths"][f"/api/v1/{path}"][method.lower()]

    def properties(holder):
        shape = holder["content"]["application/json"]["schema"] if "content" in holder else holder
        found = schema["components"]["schemas"][shape["$ref"].rpartition("/")[2]]["properties"]
        return properties(found["results"]["items"]) if "results" in found else found

    for kind in KINDS.values():
        listing = operation("GET", kind.name)
        assert {*kind.filters.split()} <= {each["name"] for each in listing["parameters"]}
        assert {*kind.columns.split()} <= properties(listing["responses"]["200"]).keys()
        if kind.prefix:
            assert kind.has_trace == (f"/api/v1/{kind.name}/{{id}}/trace" in schema["paths"])
        for name, verb in kind.verbs.items():
            route = verb.route.format(
                kind=kind.name, verb=name, object=f"{verb.target_kind or kind.name}/{{id}}"
            )
            found = operation(*route.split())
            if verb.fields:
                sent = {*verb.fields.lower().split()} - {"env_file"}  # That is read into `secret_env`.
                in_query = {each["name"] for each in found.get("parameters", [])}
                assert sent <= (
                    properties(found["requestBody"]).keys() if "requestBody" in found else in_query
                )
            if verb.columns:
                assert {*verb.columns.split()} <= properties(found["responses"]["200"]).keys()


def test_every_command_has_help_and_is_in_the_manual():
    manual, context = (ROOT / "docs/reference/cli.md").read_text(), click.Context(cli.main)
    for name in cli.main.list_commands(context):
        assert re.search(rf"^  {name} +\w", Cli()("--help").stdout, re.M)
        assert re.search(rf"`(kimo )?{name}\b", manual), name
        for verb in getattr(cli.main.get_command(context, name), "commands", ()):
            assert f"kimo {name} {verb}" in Cli()(name, verb, "-h").stdout
            assert re.search(rf"\b{verb}\b", manual), verb


@pytest.mark.parametrize(
    ("words", "also_absent"),
    [
        ("--help", {"urllib3", "psycopg"}),
        ("sessions list", {"psycopg"}),
        ("templates list", {"psycopg"}),
        ("run true", {"psycopg"}),
        ("serve --help", {"urllib3", "kimo.cli.kinds"}),
    ],
)
def test_a_command_imports_only_what_it_needs(words, also_absent):
    program = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import kimo.__main__"
    done = subprocess.run([sys.executable, "-c", program, *words.split()], capture_output=True, text=True)
    loaded = {*done.stdout.split()}
    assert "kimo.cli" in loaded
    assert not loaded & {"django", "rich", "yaml", *also_absent}


def test_an_object_is_made_listed_changed_and_deleted_by_its_name(kimo, staff, monkeypatch):
    monkeypatch.setenv("TOKEN", "hush")
    template = staff.template()["name"]
    options = ["--name=Web", "--public", "-e", "A=b=c", "--secret-env=TOKEN", "--app-ttl", "90 min"]
    made = kimo.json("environments", "create", template, *options, "--no-wait")
    assert (made["public"], made["env"], made["app_ttl_s"]) == (True, {"A": "b=c"}, 5400)

    header, row = kimo("env", "ls").stdout.splitlines()
    assert header.split()[:4] == ["ID", "NAME", "TEMPLATE", "STATUS"]
    assert row.split()[:4] == [made["id"], "Web", template, "starting"]
    assert re.search(r"^app_ttl_s +1h30m$", kimo("environment", "show", "web").stdout, re.M)
    assert not kimo.json("environments", "update", made["host"], "--no-public", "--no-wait")["public"]
    assert kimo.json("open", "web")["url"].startswith(f"{made['url']}/.kimo/login?")
    assert kimo("environments", "delete", "web", "-q").stdout == made["id"] + "\n"
    assert [change["to"] for change in kimo.json("trace", made["id"])] == ["starting", "deleted"]
    assert "No environment has the id or name 'web'" in kimo.error("environments", "show", "web")


def test_json_can_be_asked_for_anywhere(kimo, staff):
    expected = staff.all("projects")
    for words in ("--json projects list", "projects --json list", "projects list --json"):
        assert json.loads(kimo(*words.split()).stdout) == expected


def test_a_list_is_followed_through_its_pages(kimo, monkeypatch):
    ids = [kimo("projects", "create", f"p{number}", "-q").stdout.strip() for number in range(4)]
    monkeypatch.setattr(resources, "PAGE_SIZE", 2)
    monkeypatch.setattr(resources, "DEFAULT_ROWS", 3)
    assert kimo("projects", "list", "-q").stdout.split()[:4] == ids[::-1]
    assert len(kimo.json("projects", "list")) == 5
    shown = kimo("projects", "list")
    assert len(shown.stdout.splitlines()) == 4
    assert "the newest 3" in shown.stderr


def test_a_name_never_reaches_another_tenant_nor_guesses_between_projects(kimo, staff, other_org_api):
    other_org_api.environment(name="theirs")
    assert "No environment" in kimo.error("environments", "delete", "theirs")
    staff.create("projects", name="other")
    first, second = (staff.environment(name="twin", project=name) for name in ("default", "other"))
    assert f"Give an id: {second.id}, {first.id}" in kimo.error("environments", "delete", "twin")
    assert kimo.json("environments", "show", "twin", "-p", "other")["id"] == second.id


def test_limits_secrets_and_several_objects(kimo):
    assert kimo.json("projects", "create", "--name=ctf", "--max-sessions=3")["max_sessions"] == 3
    assert kimo.json("projects", "update", "ctf", "--max-sessions=none")["max_sessions"] is None
    secret = kimo("keys", "create", "robot", "-p", "ctf", "-q").stdout.strip()
    assert [each["name"] for each in kimo.with_env(KIMO_API_KEY=secret).json("projects", "list")] == ["ctf"]
    partly = kimo("keys", "delete", "robot", "key-" + "a" * 20, code=1)
    assert "robot" in partly.stdout
    assert "revoked. Check KIMO_API_KEY" in kimo.with_env(KIMO_API_KEY=secret).error("projects", "list")


def test_a_file_gives_the_fields_of_any_kind(kimo, staff, tmp_path):
    (file := tmp_path / "s.yaml").write_text("template: nope\nmetadata: {try: 3, version: 3.10, ok: true}\n")
    assert "s.yaml, line 1: template:" in kimo.error("sessions", "create", "-f", file)
    made = kimo.json("sessions", "create", staff.template()["name"], "-f", file, "--no-wait")
    assert made["metadata"] == {"try": 3, "version": "3.10", "ok": True}


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("sesions list", 2, "Did you mean sessions?"),
        ("get sessions", 2, "Did you mean `kimo KIND show`?"),
        ("help", 2, "Did you mean --help?"),
        ("sessions create --snapshot nope", 1, "No snapshot has the id or name 'nope'"),
        ("sessions create a --template b", 2, "given twice"),
        ("sessions create -e NOT_SET_ANYWHERE", 2, "NAME=VALUE"),
        ("sessions create --idle-timeout soon", 1, "--idle-timeout: "),
        ("sessions list --state asleep", 1, "Choose one of: pending"),
        ("sessions show ../keys", 1, "No session has"),
        ("templates show ..", 1, "No template has"),
        (f"exec tpl-{'a' * 20} true", 125, "This takes environments, sessions"),
        ("cp a b", 2, "One side"),
        ("cp x:../../etc/passwd .", 1, "outside the workspace"),
    ],
)
def test_a_mistake_is_named(kimo, words, code, message):
    result = kimo(*words.split(), "--json" if code == 1 else "--", code=code)
    assert message in result.stderr
    assert not result.stdout


def test_the_address_and_the_key_can_be_typed_loosely(kimo):
    url, key = kimo.variables["KIMO_URL"], kimo.variables["KIMO_API_KEY"]
    for typed in (f"{url}/", f"{url}/api/v1/\r", url.removeprefix("http://"), f'"{url}/admin/"'):
        assert Cli(typed, f" {key}\r", http_proxy="http://127.0.0.1:1").json("projects", "list")
    assert "Set KIMO_API_KEY" in Cli(url).error("projects", "list")
    assert "KIMO_URL is not valid" in Cli("ftp://a:hush@b", key).error("projects", "list")
    said = Cli(f"http://user:hush@127.0.0.1:{free_port()}", key).error("projects", "list")
    assert "Connection refused" in said
    assert "hush" not in said


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        ("200 OK", [], "not as Kimo's API does"),
        ("301 Moved", [("Location", "http://127.0.0.1:1/")], "a redirect to http://127.0.0.1:1/"),
        ("502 Bad Gateway", [], "kimo doctor"),
    ],
)
def test_another_server_at_the_address_is_named(status, headers, message):
    with serving(lambda _, begin: begin(status, headers) and [b"<html>"]) as url:
        assert message in Cli(url, "key").error("sessions", "list")


def test_what_others_wrote_cannot_steer_a_terminal(kimo, staff):
    staff.post("projects/default:disable", json={"reason": "[red]\u202eflipped"})
    staff.template(name="evil", env={"A": HOSTILE}, files={HOSTILE: "one\ntwo"})
    shown = kimo("templates", "show", "evil").stdout + kimo("projects", "list").stdout
    assert shown.count(r"[red]\x1b]0;owned\x07\x9b2J\u202e") == 2
    assert r"[red]\u202eflipped" in shown
    assert shown.replace("\n", "").isprintable()
    assert text.escape_log(f"\x1b[31mred\x1b[0m\t{HOSTILE}\n").startswith(
        "\x1b[31mred\x1b[0m\t[red]\\x1b]0;owned\\x07\\x9b"
    )


def test_a_followed_log_goes_on_after_its_last_whole_line(monkeypatch):
    answers = {"": b"", "0": b"7 a\n8 \n9 ha", "8": b"9 half b\n"}

    def application(request, begin):
        after = request["QUERY_STRING"].partition("after=")[2]
        begin("200 OK", [("Content-Length", "9" if after == "8" else "99")])
        yield answers[after]

    with serving(application) as url:
        monkeypatch.setenv("KIMO_URL", url)
        assert "".join(client.Api(needs_key=False).follow_log("sessions/any/logs")) == "a\n\nhalf b\n"


def test_output_goes_on_from_where_a_connection_was_lost(monkeypatch):
    def application(request, begin):
        offset = int(request["QUERY_STRING"].partition("offset=")[2])
        begin("200 OK", [("Content-Length", str(6 - offset))])
        yield b"abcdef"[offset : offset + 4]

    with serving(application) as url:
        monkeypatch.setenv("KIMO_URL", url)
        assert b"".join(client.Api(needs_key=False).follow_output("runs/any/stdout")) == b"abcdef"


def test_an_outage_is_waited_out_once_and_not_again_to_clean_up(monkeypatch, capsys):
    now = [1.0]
    monkeypatch.setattr(
        client, "time", SimpleNamespace(monotonic=lambda: now[-1], sleep=lambda s: now.append(now[-1] + s))
    )

    def application(request, begin):
        begin("201 Created" if request["REQUEST_METHOD"] == "POST" else "502 Bad Gateway", [])
        return [b'{"id": "one"}']

    with serving(application) as url:
        monkeypatch.setenv("KIMO_URL", url)
        monkeypatch.setattr(client, "RETRY_INTERVAL_S", 10)
        api = client.Api(needs_key=False)
        with pytest.raises(OutageError), cleanup.temporary_object(api, "sessions", {}):
            list(api.follow_output("runs/any/stdout"))
    assert client.OUTAGE_TIMEOUT_S < now[-1] < 2 * client.OUTAGE_TIMEOUT_S
    assert "Could not remove sessions/one" in capsys.readouterr().err


def test_with_no_scheme_the_key_goes_in_the_clear_only_to_this_machine(monkeypatch):
    for typed, scheme in {"localhost:8443": "http", "kimo.example.com:8443": "https"}.items():
        monkeypatch.setenv("KIMO_URL", typed)
        assert client._read_origin(None, None) == f"{scheme}://{typed}"


@pytest.mark.parametrize(
    "words", ["-w a it grep -w b", "it -w a grep -w b", "it -w a -- grep -w b", "-w a -- it grep -w b"]
)
def test_a_command_keeps_its_own_options(words):
    """This also fails if the private parser class behind click's `make_parser` changes."""
    given = runs.exec_command.make_context("exec", words.split()).params
    assert (given["target"], given["cwd"], given["command"]) == ("it", "a", ("grep", "-w", "b"))


def test_closed_streams_and_a_full_disk_give_no_traceback(kimo):
    def said(words):
        command = ["sh", "-c", f'exec "$0" -m kimo {words}', sys.executable]
        return subprocess.run(command, env=os.environ | kimo.variables, capture_output=True, text=True).stderr

    assert said("templates apply - <&- >&-") == "Error: standard input defines nothing.\n"
    assert said("projects list -q >/dev/full").startswith("Error: No space left on device.")


def test_what_was_made_is_named_after_ctrl_c(kimo, staff, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(waiting, "wait_until_settled", interrupted)
    shown = kimo("sessions", "create", staff.template()["name"], "-q", code=130)
    assert shown.stdout.split() == [each["id"] for each in staff.all("sessions")]


def answering(**item):
    return serving(lambda _, begin: begin("200 OK", []) and [json.dumps(item).encode()])


@pytest.mark.parametrize(
    ("words", "prefix", "code"), [("templates cancel", "tpl", 0), ("environments update", "env", 1)]
)
def test_a_verb_fails_with_its_object_unless_that_was_its_aim(words, prefix, code):
    with answering(id=(label := f"{prefix}-{'a' * 20}"), state="failed") as url:
        Cli(url, "key")(*words.split(), label, code=code)


def test_a_queued_run_says_so(monkeypatch, capsys):
    monkeypatch.setattr(runs, "QUEUED_NOTICE_DELAY_S", 0)
    with answering(state="queued") as url:
        monkeypatch.setenv("KIMO_URL", url)
        runs._warn_if_queued(client.Api(needs_key=False), "runs/any")
    assert "paused" in capsys.readouterr().err


def test_long_work_says_how_it_goes_and_quick_work_says_nothing(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LINE_INTERVAL_S", 600)
    with progress.ProgressBar("Quick"):
        pass
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "LINE_INTERVAL_S", 0.01)
    said = []
    monkeypatch.setattr(progress.output, "note", said.append)
    with progress.ProgressBar("Copying") as shown:
        shown.total_bytes, shown.done_bytes = 2**21, 2**19
        eventually(lambda: "Copying (512 KiB of 2 MiB)" in said)


def listing(*entries):
    """A sandbox whose top folder has these, each as (href, type)."""

    def application(request, begin):
        is_folder = request["PATH_INFO"].endswith(("/files/", "/sub"))
        begin("200 OK", [("Kimo-Type", "folder" if is_folder else "file")])
        found = [("inner", "file")] if request["PATH_INFO"].endswith("/sub") else entries
        page = {
            "results": [{"href": href, "type": kind, "mode": "6755", "size": 7} for href, kind in found],
            "next": None,
        }
        return [json.dumps(page).encode() if is_folder else b"planted"]

    return serving(application)


@pytest.mark.parametrize(
    "href", ["..", "%2E%2E", "..%2Fescaped", "../escaped", "%2Fescaped", "", ".", "a%00"]
)
def test_a_sandbox_cannot_name_a_file_outside_the_destination(tmp_path, href):
    with listing((href, "file")) as url:
        assert "not a valid file name" in Cli(url, "key").error("cp", f"ses-{'a' * 20}:", tmp_path / "into")
    assert list(tmp_path.rglob("*")) == [tmp_path / "into"]


def test_a_file_called_dash_is_not_a_stream(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with listing(("-", "file")) as url:
        kimo, place = Cli(url, "key"), f"ses-{'a' * 20}:"
        assert kimo("cp", f"{place}-", ".").stdout == ""
        assert kimo("cp", f"{place}-", "-").stdout == (tmp_path / "-").read_text() == "planted"
        assert "is a folder" in kimo.error("cp", place, "-")


def test_nothing_is_written_through_a_link_and_no_link_is_made(tmp_path):
    (into := tmp_path / "into").mkdir(), (outside := tmp_path / "outside").mkdir()
    (into / "file").symlink_to(outside / "victim"), (into / "sub").symlink_to(outside)
    with listing(("file", "file"), ("%1B[2Jlink", "link")) as url:
        assert r"Left out \x1b[2Jlink" in Cli(url, "key")("cp", f"ses-{'a' * 20}:", into).stderr
    with listing(("sub", "folder")) as url:
        assert "sub is a link here" in Cli(url, "key").error("cp", f"ses-{'a' * 20}:", into)
    assert not list(outside.iterdir())
    assert sorted(path.name for path in into.iterdir()) == ["file", "sub"]
    assert (into / "file").lstat().st_mode & 0o177700 == 0o100700
