"""What `kimo deploy` and `kimo templates apply` read from a folder, and what they leave there."""

import io
import os
import subprocess
import tarfile

import pytest
from dotenv.parser import parse_stream

from kimo.cli.app_sources import open_source
from kimo.core.app_files import apps, definitions, env_files, packing
from kimo.core.app_files.errors import InvalidFile
from kimo.core.app_files.ignore_rules import select_files
from tests.support.cli import Cli


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def sent(folder, **options):
    return {name for name, path in select_files(folder, print, **options).items() if path.is_file()}


def git(folder, *words):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "core.excludesFile=/dev/null"]
    return subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True).stdout


def test_it_leaves_out_what_git_does(tmp_path):
    names = "a.log keep.log db.sqlite3 src/db.sqlite3 src/b.log src/c.log build/keep.log media/x media/.keep"
    rules = (
        "# Logs\n*.log\n!keep.log\n/db.sqlite3\nbuild/\nmedia/*\n!media/.keep\n!\n[\ndocs/**/tmp\nb\\ c \n"
    )
    write(tmp_path, dict.fromkeys([*names.split(), "docs/a/b/tmp", "src/build", "b c"], ""))
    write(tmp_path, {".gitignore": rules, "src/.gitignore": "!b.log\n"})
    git(tmp_path, "init"), git(tmp_path, "add", ".")
    assert sent(tmp_path) == set(git(tmp_path, "ls-files").decode().splitlines())
    assert sent(tmp_path / "src") == set(git(tmp_path / "src", "ls-files").decode().splitlines())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rules_can_be_saved_on_windows(tmp_path, encoding):
    write(tmp_path, {".gitignore": "one\r\ntwo\r\n.*".encode(encoding), "one": "", "two": "", "three": ""})
    assert sent(tmp_path) == {"three"}


def test_secrets_and_git_are_sent_only_if_named_outright(tmp_path):
    names = (".env", "src/.env.production", ".env.example", ".git/config", "src/app.py", "keys", "dist/a.js")
    write(tmp_path, dict.fromkeys(names, "") | {".gitignore": "dist/*\n.gitignore"})
    assert sent(tmp_path, secrets=[tmp_path / "keys"]) == {".env.example", "src/app.py"}
    assert sent(tmp_path / "dist", root=tmp_path) == {"a.js"}
    write(tmp_path, {".dockerignore": "*\n!src\n!.*"})
    assert sent(tmp_path) == {".dockerignore", ".env.example", "src/app.py"}
    write(tmp_path, {".dockerignore": "*\n!.env\n!dist"})
    assert sent(tmp_path) == {".env", "dist/a.js"}


def test_a_context_follows_dockerignore_and_does_not_depend_on_time(tmp_path):
    rules = b"\xef\xbb\xbf# No.\r\n*.log\r\n!keep.log\r\n**/*.py[co]\r\n/build/\r\n!build/kept"
    names = (".env", "a.log", "keep.log", "src/b.log", "src/c.pyc", "build/out", "build/kept")
    write(tmp_path, dict.fromkeys(names, "text") | {".dockerignore": rules})
    (tmp_path / "link").symlink_to("src")

    def packed():
        packing.pack(select_files(tmp_path, print), archive := io.BytesIO())
        return archive.getvalue()

    with tarfile.open(fileobj=io.BytesIO(first := packed())) as tar:
        assert set(tar.getnames()) == {".dockerignore", "keep.log", "link", "src", "src/b.log", "build/kept"}
        assert tar.getmember("link").issym()
    os.utime(tmp_path / "keep.log", (1, 1))
    assert packed() == first


def test_a_repository_cannot_have_the_password_in_its_url_sent(tmp_path):
    write(tmp_path, {"index.html": "", ".dockerignore": "!.git"})
    git(tmp_path, "init"), git(tmp_path, "add", "."), git(tmp_path, "commit", "-m", "First")
    with open_source(f"file://me:hush@localhost{tmp_path}") as source:
        assert sent(source.path) == {".dockerignore", "index.html"}


def test_a_link_to_a_file_of_secrets_is_left_out(tmp_path, capsys):
    write(tmp_path, {".env": "A=hush", "passwords": "B=hush", "app/page": ""})
    for name, target in {"prod.env": "../.env", "settings": "../passwords", "loop": "loop"}.items():
        (tmp_path / "app" / name).symlink_to(target)
    assert list(select_files(tmp_path / "app", print, secrets=[tmp_path / "app/settings"])) == [
        "loop",
        "page",
    ]
    assert capsys.readouterr().out == "Left out (secrets): prod.env, settings\n"


def test_a_hard_link_is_packed_as_a_file_of_its_own(tmp_path):
    (tmp_path / "b").hardlink_to(write(tmp_path, {"a": "text"}) / "a")
    packing.pack(select_files(tmp_path, print), archive := io.BytesIO())
    with tarfile.open(fileobj=io.BytesIO(archive.getvalue())) as tar:
        assert [(entry.isreg(), tar.extractfile(entry).read()) for entry in tar] == [(True, b"text")] * 2


def test_the_undocumented_parser_of_python_dotenv_has_not_changed():
    good, bad = parse_stream(io.StringIO('A=1\nB="open\n'))
    assert (good.key, good.value, good.error) == ("A", "1", False)
    assert (bad.error, bad.original.line, bad.original.string) == (True, 2, 'B="open\n')


def test_apply_lists_what_it_leaves_out_and_packs_what_is_not_text(tmp_path):
    files = {".gitignore": "*.sqlite3\n.git*", "db.sqlite3": "", ".env": "A=hush", "app.py": "text"}
    write(tmp_path, files | {"kimo.yaml": "- files: .\n- files: [app.py, .env]"})
    result = Cli()("templates", "apply", tmp_path, "--dry-run")
    assert "Left out (.gitignore): .gitignore, db.sqlite3\nLeft out (secrets): .env\n" in result.stderr
    write(tmp_path, {"logo.png": b"\x89PNG"})
    whole, named = Cli().json("templates", "apply", tmp_path, "--dry-run")
    assert whole == {"archive": ["app.py", "kimo.yaml", "logo.png"]}
    assert named == {"files": {"app.py": "text", ".env": "A=hush"}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_an_env_file_as_people_write_it(tmp_path, encoding, line_end):
    text = "A=1\n# No.\n\nexport B = 'two # $A'\nC=\"x\ny\" # No.\nD=\nPORT=5000\nE=pa$$wörd#1=\n"
    write(tmp_path, {".env": text.replace("\n", line_end).encode(encoding)})
    expected = {"A": "1", "B": "two # $A", "C": "x\ny", "D": "", "E": "pa$$wörd#1="}
    assert env_files.read_variables([tmp_path / ".env"], print) == expected


@pytest.mark.parametrize("line", ['B="hush', "hush", "B: hush", "my-name=hush"])
def test_an_error_in_an_env_file_is_named_by_its_line_and_not_shown(tmp_path, line):
    with pytest.raises(InvalidFile, match="line 3: Write NAME=value") as caught:
        env_files.read_variables([write(tmp_path, {".env": f"A=1\n\n{line}\n"}) / ".env"], print)
    assert "hush" not in caught.value.message


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"Dockerfile": "FROM a\nEXPOSE 3000/tcp"}, {"context": ".", "ports": ["3000"]}),
        (
            {"Procfile": "worker: a\r\nweb: gunicorn b\r\n", "requirements.txt": ""},
            {"command": "gunicorn b", "setup": "pip install -r requirements.txt", "files": "."},
        ),
        ({"package.json": "{}"}, {"command": "npm start", "setup": "npm install"}),
        ({"index.html": ""}, {"command": apps.STATIC_SERVER, "name": "my-shop"}),
        ({"kimo.yaml": "name: x\nimage: y", "Dockerfile": ""}, {"name": "x", "image": "y"}),
    ],
)
def test_how_an_app_starts_is_found_in_its_files(tmp_path, files, expected):
    with open_source(str(write(tmp_path / "My Shop", files))) as source:
        assert apps.load_definition(source, {}, print).fields.items() >= expected.items()


@pytest.mark.parametrize("line", ["files: ../{}", "files: [link]", "env_file: {}/secret", "context: {}"])
def test_a_repository_cannot_have_a_file_of_this_machine_sent(tmp_path, line):
    repository = write(tmp_path / "app", {"kimo.yaml": line.format(write(tmp_path, {"secret": "A=1"}))})
    (repository / "link").symlink_to(tmp_path / "secret")
    git(repository, "init"), git(repository, "add", "."), git(repository, "commit", "-m", "First")
    with open_source(repository.as_uri()) as source:
        document = apps.load_definition(source, {}, print)
        with pytest.raises(InvalidFile, match="outside the repository"):
            definitions.expand(document, definitions.pop_env_files(document), print)
