"""Registering an app from an uploaded archive of its folder."""

import asyncio
import hashlib
import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from environments.catalog import uploads
from environments.catalog.models import Context
from environments.catalog.uploads import UploadOverrides
from kimo.cli.app_sources import open_source
from kimo.core.app_files import apps, packing, unpacking, upload_reader
from kimo.core.app_files.errors import InvalidFile
from kimo.core.errors import TooLarge
from kimo.core.storage import spool
from projects.models import Organization
from tests.kimo.test_cli_apps import write
from tests.support.api import expect

PAGE = {"index.html": "Hello"}


def make_zip(files, *, system=3):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            info = zipfile.ZipInfo(name)
            info.create_system = system
            archive.writestr(info, text, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def make_tar(files, mode="w"):
    """Return a tar of the files. A value may be the text, or a pair of an entry's type and its target."""
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=mode) as archive:
        for name, value in files.items():
            info, data = tarfile.TarInfo(name), value.encode() if isinstance(value, str) else b""
            info.size = len(data)
            if isinstance(value, tuple):
                info.type, info.linkname = value
            archive.addfile(info, io.BytesIO(data))
    return content.getvalue()


def link(target):
    return tarfile.SYMTYPE, target


@pytest.fixture
def unpack(tmp_path):
    def run(content, notes=None, *, room_bytes=2**30, max_strip=64):
        (tmp_path / "upload").write_bytes(content)
        note = print if notes is None else notes.append
        app = tmp_path / "app"
        top = unpacking.unpack(tmp_path / "upload", app, note, room_bytes=room_bytes, max_strip=max_strip)
        return top, {
            str(path.relative_to(app)) for path in app.rglob("*") if path.is_symlink() or path.is_file()
        }

    return run


@pytest.fixture
def upload(api, settings, tmp_path):
    settings.SPOOL = tmp_path / "spool"
    organization = Organization.objects.get(pk=api.read("me")["organization"])

    def run(content, filename="upload.zip", **overrides):
        async def body():
            yield content[:100]
            yield content[100:]

        options = {"filename": filename, "overrides": UploadOverrides(**overrides), "actor": "test"}
        return asyncio.run(uploads.register_upload(organization, body(), **options))

    yield run
    assert not list(settings.SPOOL.glob("*"))


@pytest.mark.parametrize(
    ("content", "top"),
    [
        (make_zip({"a.py": "", "img/é.png": ""}), ""),
        (
            make_zip({"Shop\\": "", "Shop\\a.py": "", "Shop\\img\\é.png": "", "desktop.ini": ""}, system=0),
            "Shop",
        ),
        (
            make_zip(
                {"Shop/a.py": "", "Shop/img/e??.png": "", "__MACOSX/Shop/._a.py": "", ".DS_Store": ""}
            ).replace(b"e??.png", "e\u0301.png".encode()),
            "Shop",
        ),
        (make_zip({"/": "", "Shop/Shop/a.py": "", "Shop/Shop/img/é.png": ""}), "Shop"),
        (make_tar({"./a.py": "", "./._a.py": "", "./img/é.png": (tarfile.LNKTYPE, "./a.py")}, "w:gz"), ""),
    ],
    ids=["flat", "powershell", "finder", "nested", "bsdtar"],
)
def test_archives_as_tools_make_them_give_the_same_folder(unpack, content, top):
    assert unpack(content) == (top, {"a.py", "img/é.png"})


def test_a_script_from_windows_is_executable(unpack, tmp_path):
    unpack(make_zip({"run.sh": "#!/bin/sh", "a.py": ""}, system=0))
    assert [(tmp_path / "app" / name).stat().st_mode & 0o777 for name in ("run.sh", "a.py")] == [0o755, 0o644]


REFUSED = {
    "parent": (make_zip({"../a": ""}), "outside the app's folder"),
    "windows parent": (make_zip({"a\\..\\..\\b": ""}, system=0), "outside the app's folder"),
    "absolute": (make_tar({"/a": ""}), "outside the app's folder"),
    "through a link": (make_tar({"a": link(".."), "a/b": "", "c": ""}), "both as a folder"),
    "hard link": (make_tar({"a": (tarfile.LNKTYPE, "../upload")}), "hard link"),
    "long": (make_zip({"a" * 256: ""}), "too long"),
    "deep": (make_zip({"a/" * 65 + "b": ""}), "too long"),
    "large": (make_zip({"a": "0" * 2**20, "b": "0"}), "over 1 MiB"),
    "large by hard links": (make_tar({"a": "0" * 2**20, "b": (tarfile.LNKTYPE, "a")}, "w:gz"), "over 1 MiB"),
    "many": (make_zip({str(number): "" for number in range(101)}), "more than 100 files"),
    "many folders": (make_zip({f"{number}/a/b/c": "" for number in range(40)}), "more than 100 files"),
    "cut zip": (make_zip(PAGE)[:-30], "damaged"),
    "cut tar": (make_tar(PAGE | {"b": "b"})[:1024], "damaged"),
    "cut gzip": (make_tar(PAGE, "w:gz")[:-4], "damaged"),
    "empty": (make_zip({"a/": ""}), "no files"),
    "nothing": (b"", "not a .zip"),
    "text": (b"name: a", "not a .zip"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=list(REFUSED))
def test_a_bad_archive_is_refused_before_anything_is_written(unpack, tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(unpacking, "MAX_UNPACKED_MIB", 1)
    monkeypatch.setattr(unpacking, "MAX_ENTRIES", 100)
    with pytest.raises(InvalidFile, match=message):
        unpack(content)
    assert [path.name for path in tmp_path.iterdir()] == ["upload"]


def test_only_links_that_stay_inside_are_kept(unpack, tmp_path):
    inside = {"a/up": link(".."), "a/page": link("../index.html"), "loop": link("loop")}
    outside = {"out": link("../upload"), "chain": link("a/up/../upload"), "absolute": link(str(tmp_path))}
    _, names = unpack(make_tar(PAGE | inside | outside | {"pipe": (tarfile.FIFOTYPE, "")}), notes := [])
    assert names == {*PAGE, *inside}
    assert notes == [
        "Left out (links that may lead outside): out, chain, absolute",
        "Left out (not a file): pipe",
    ]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_upload_gives_the_version_that_the_cli_makes(api, upload, tmp_path, kind):
    files = {"kimo.yaml": "command: ./run\nenv_file: .env", ".env": "A=hush\nPORT=1", "run": "#!/bin/sh"}
    folder = write(tmp_path / "My Shop", files | {".gitignore": "*.log", "a.log": "", "img/a.png": b"\x89"})
    (folder / "run").chmod(0o755)
    write(tmp_path, {".git/HEAD": "", ".gitignore": "/spool\napp/img"})  # The server's files do not count.
    archive = shutil.make_archive(tmp_path / "upload", kind, tmp_path, folder.name)
    app = upload(Path(archive).read_bytes())
    assert (app.template.name, app.secret_env) == ("my-shop", {"A": "hush"})
    assert app.notes == [
        ".env, line 2: PORT is left out, because Kimo sets it.",
        "Left out (.gitignore): a.log",
        "Left out (secrets): .env",
    ]
    with open_source(str(folder)) as source:
        local = apps.prepare(source, {}, print)
    packing.pack(local.uploads["archive"], packed := io.BytesIO())
    digest = f"sha256:{hashlib.sha256(packed.getvalue()).hexdigest()}"
    again = expect(api.post("templates", json=local.document.fields | {"archive": digest}), 200)
    assert again["id"] == app.template.pk


def test_the_users_choices_override_what_is_inferred(upload):
    assert upload(make_zip(PAGE), "C:\\fakepath\\My Site (2).ZIP").template.name == "my-site"
    template = upload(make_zip(PAGE), command="serve", ports=81, default_name="Shop").template
    definition = template.definition
    assert (template.name, definition.command[-1], definition.ports[0].port) == ("shop", "serve", 81)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.py": ""}, "Nothing says how upload starts. Give a command"),
        ({"kimo.yaml": "name: a\ntier: big"}, "kimo.yaml, line 2: tier: A valid integer"),
        (
            {"kimo.yaml": "env_file: ../../upload"},
            "kimo.yaml, line 1: env_file: ../../upload is outside the archive",
        ),
        (
            {"kimo.yaml": "env_file: e", "e": "WORKSPACE=1"},
            "kimo.yaml, line 1: env_file: WORKSPACE is set by Kimo",
        ),
        ({"kimo.yaml": f"files: {'a' * 300}"}, "It cannot be read: File name too long"),
        (PAGE | {".dockerignore": "[z-a]"}, ".dockerignore, line 1: This pattern is not valid"),
        (PAGE | {".dockerignore": "**a" * 30 + "b", "a" * 100: ""}, "Choosing its files took too long"),
    ],
    ids=["no command", "field", "outside", "secret", "long path", "pattern", "slow pattern"],
)
def test_an_invalid_app_is_explained_and_stores_nothing(upload, monkeypatch, files, message):
    if message.startswith("Choosing"):
        monkeypatch.setattr(upload_reader, "SELECTION_TIMEOUT_S", 0.3)
    with pytest.raises(InvalidFile) as caught:
        upload(make_zip(files))
    assert caught.value.message.startswith(message)
    assert not Context.objects.exists()


def test_an_upload_is_refused_if_it_is_too_large_or_the_disk_too_full(upload, monkeypatch):
    monkeypatch.setattr(spool, "room_bytes", lambda: 100)
    with pytest.raises(spool.SpoolFull, match="would not fit"):
        upload(make_zip(PAGE))
    monkeypatch.setattr(uploads, "MAX_BYTES", 50)
    with pytest.raises(TooLarge):
        upload(make_zip(PAGE))
