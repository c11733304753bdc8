"""Tests of build planning, which needs no pod, and of reading a builder's archive and an SBOM."""

import gzip
import hashlib
import io
import json
import subprocess
import tarfile
from pathlib import Path

import msgspec
import pytest

from environments.builds import builder, osv, packages, scanner
from environments.builds.outcomes import StepFailed
from environments.catalog import lifecycle, plans, registries
from environments.catalog.models import PinnedImage, Template
from environments.catalog.pods import check_allowed
from environments.runtime import layouts
from kimo import config
from kimo.config import builds
from kimo.core.errors import Invalid
from kimo.core.storage import objects
from tests.support.api import expect, status_and_code
from tests.support.needs import need


def create_error_message(api, status=400, **definition):
    return expect(api.post("templates", json={"name": "a", **definition}), status)["error"]["message"]


def test_without_the_tools_a_plain_template_works_and_a_containerfile_says_what_to_install(
    api, monkeypatch, settings
):
    settings.RUNTIME = "kubernetes"
    monkeypatch.setenv("PATH", "")
    version = api.version(image="nginx")
    assert (version["state"], set(version.steps().values()), version["images"]) == ("ready", {"skipped"}, [])
    assert "KIMO_SOURCE_REGISTRIES" in version["steps"][1]["detail"]
    assert (version.log(), status_and_code(api.get(f"{version.path}/sbom"))) == ("", (404, "not_found"))
    error_message = create_error_message(api, containerfile="FROM scratch")
    assert all(word in error_message for word in ("Install skopeo", "Set KIMO_REGISTRY"))


@pytest.mark.parametrize("step", ["scan", "sign"])
def test_a_required_step_cannot_be_bypassed(api, configured_tools, settings, step):
    api.version(name="old", image="nginx")
    settings.REQUIRED_STEPS = {step}
    with pytest.raises(Invalid, match="which the operator requires"):
        check_allowed(Template.objects.get())
    assert "nginx is not in a registry" in create_error_message(api, image="nginx")
    assert "redis is not in a registry" in create_error_message(
        api, image=configured_tools.base, services=[{"name": "db", "image": "redis"}]
    )
    assert api.version()["state"] == "ready"
    settings.ADVISORIES = settings.SIGNING_KEY = None
    assert f"requires the step `{step}`" in create_error_message(api, image=configured_tools.base)


def test_another_organizations_image_cannot_be_named(api, other_org_api, configured_tools):
    theirs = (
        f"{configured_tools.hosts[0]}/kimo/{other_org_api.read('me')['organization']}/app@sha256:{'0' * 64}"
    )
    assert "another organization" in create_error_message(api, image=theirs)
    assert "another organization" in create_error_message(api, services=[{"name": "db", "image": theirs}])
    assert other_org_api.version(image=theirs)["state"] == "building"


def test_a_build_starts_only_from_its_own_organizations_images_and_files(
    api, other_org_api, configured_tools, monkeypatch
):
    monkeypatch.setattr(plans, "check_buildable", lambda by_staff: None)  # It would ask the runtime.
    theirs = other_org_api.version(name="app")
    pinned = f"{registries.repository_of(Template.objects.get())}@sha256:{'0' * 64}"
    Template.objects.update(stored_images=[{"given": "", "pinned": pinned}])
    on_base = {"containerfile": "FROM localhost/base", "base_image": pinned}
    assert "another organization" in create_error_message(api, **on_base)
    assert "KIMO_SOURCE_REGISTRIES" in create_error_message(api, **on_base | {"base_image": "nginx"})
    assert "Give the id" in create_error_message(api, setup="true", setup_from=theirs.id)
    assert other_org_api.version(**on_base, setup="true", setup_from=theirs.id)["state"] == "building"


def test_concurrent_builds_are_limited(api):
    for _ in range(lifecycle.MAX_BUILDING):
        version = api.version(setup="true")
    assert "10 templates at once" in create_error_message(api, 429, setup="true")
    version.do("cancel")
    assert api.version(setup="true")["state"] == "building"


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ({"containerfile": ""}, "may not be blank"),
        ({"containerfile": "./Dockerfile"}, "no FROM line"),
        ({"containerfile": "FROM a", "image": "a"}, "not both"),
        ({"services": [{"name": "db", "image": "sha256:a3"}]}, "Name its repository"),
        ({"context": "0" * 64}, "needs a `containerfile`"),
        ({"containerfile": "FROM a", "context": "app.tar"}, "PUT /contexts"),
    ],
)
def test_a_bad_definition_names_its_cause(api, definition, cause):
    assert cause in create_error_message(api, **definition)


def test_a_containerfile_from_windows_is_the_same_version_and_a_context_must_exist(staff, configured_tools):
    first = staff.version(name="a", containerfile="from scratch\nCOPY . /\n")
    again = staff.post("templates", json={"name": "a", "containerfile": "\ufefffrom scratch\r\nCOPY . /\r\n"})
    assert expect(again, 200)["id"] == first.id
    assert "no such context" in create_error_message(staff, containerfile="FROM a", context="0" * 64)


@pytest.mark.parametrize(
    ("image", "parsed", "is_readable"),
    [
        ("python", ("docker.io/library/python", ":latest"), True),
        ("index.docker.io/a/b:1", ("docker.io/a/b", ":1"), True),
        (f"ghcr.io/ours/b:1@sha256:{'a' * 64}", ("ghcr.io/ours/b", f"@sha256:{'a' * 64}"), True),
        ("ghcr.io/ours-not/b", ("ghcr.io/ours-not/b", ":latest"), False),
        ("docker.io.example/a", ("docker.io.example/a", ":latest"), False),
        ("ghcr.io/ours/../theirs", None, False),
        ("--help", None, False),
    ],
)
def test_only_a_listed_registry_is_read(settings, monkeypatch, image, parsed, is_readable):
    monkeypatch.setenv("KIMO_SOURCE_REGISTRIES", "Docker.io, https://ghcr.io/ours/")
    settings.SOURCE_REGISTRIES = builds.source_registries()
    assert (registries.parse_image_name(image), registries.is_allowed_source(image)) == (parsed, is_readable)


@pytest.mark.parametrize(("value", "is_readable"), [("", True), ("none", False)])
def test_docker_hub_is_read_on_kubernetes_unless_turned_off(settings, monkeypatch, value, is_readable):
    monkeypatch.setenv("KIMO_RUNTIME", "kubernetes")
    monkeypatch.setenv("KIMO_SOURCE_REGISTRIES", value)
    settings.SOURCE_REGISTRIES = builds.source_registries()
    assert registries.is_allowed_source("postgres:17") == is_readable


def test_the_build_script_refuses_a_tenant_where_the_cluster_has_ignored_host_users(tmp_path):
    uid_map = Path("/proc/self/uid_map")
    need(
        uid_map.exists() and uid_map.read_text().split() == ["0", "0", str(2**32 - 1)],
        "It needs the first user namespace",
    )
    done = subprocess.run(["sh", builder.SCRIPT, "confined"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "only staff may build" in done.stderr, [*tmp_path.iterdir()]) == (1, True, [])


def write_image_archive(folder, layer=b"layer", descriptor=None, extra=None):
    def blob(content):
        files[f"blobs/sha256/{hashlib.sha256(content).hexdigest()}"] = content
        return {"digest": f"sha256:{hashlib.sha256(content).hexdigest()}"}

    files = {}
    manifest = {"config": blob(b"{}"), "layers": [blob(layer) | (descriptor or {})]}
    files["index.json"] = json.dumps({"manifests": [blob(json.dumps(manifest).encode())]}).encode()
    with tarfile.open(folder / "image.tar", "w") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
        if extra:
            member = tarfile.TarInfo()
            for name, value in extra.items():
                setattr(member, name, value)
            archive.addfile(member)
    return folder / "image.tar"


@pytest.mark.parametrize(
    ("defect", "cause"),
    [
        ({"extra": {"name": "../outside"}}, "unexpected entry"),
        (
            {"extra": {"name": "oci-layout", "type": tarfile.SYMTYPE, "linkname": "/etc/passwd"}},
            "unexpected entry",
        ),
        ({"extra": {"name": "oci-layout", "pax_headers": {"comment": "x" * 2**17}}}, "header is too long"),
        ({"descriptor": {"digest": "sha256:../../../x"}}, "not a valid image"),
        ({"descriptor": {"urls": ["http://127.0.0.1:1/"]}}, "not a valid image"),
        ({"descriptor": {"URLs": ["http://127.0.0.1:1/"]}}, "in another case"),
        ({"descriptor": {"digest": "sha256:" + "0" * 64}}, "is missing"),
        ({"layer": gzip.compress(bytes(2**21))}, "is larger than"),
        ({"layer": gzip.compress(b"layer")[:-5]}, "not a valid image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_builder_archive_that_is_not_a_valid_image_is_rejected(tmp_path, monkeypatch, defect, cause):
    monkeypatch.setattr(layouts, "MAX_BYTES", 2**20)
    unpack_and_check(write_image_archive(tmp_path), tmp_path / "sound")
    with pytest.raises(layouts.InvalidImage, match=cause):
        unpack_and_check(write_image_archive(tmp_path, **defect), tmp_path / "odd")
    assert not (tmp_path / "outside").exists()


def test_checking_a_layer_of_padding_can_be_cancelled(tmp_path):
    progress_calls = iter(range(2))
    with pytest.raises(RuntimeError, match="StopIteration"):
        unpack_and_check(
            write_image_archive(tmp_path, gzip.compress(b"x") + bytes(2**22)),
            tmp_path / "image",
            lambda: next(progress_calls),
        )


def unpack_and_check(archive, folder, check_can_continue=lambda: None):
    layouts.unpack(archive, folder)
    layouts.check_image(folder, check_can_continue)


def sbom_of(*purls):
    return json.dumps({"components": [{"purl": purl} for purl in purls]}).encode()


@pytest.mark.parametrize(
    ("purl", "package"),
    [
        (
            "pkg:deb/debian/bash@5.2-2%2Bb1?distro=debian-12.5&upstream=bash%405.2-2",
            ("bash", "5.2-2", "Debian:12"),
        ),
        (
            "pkg:deb/ubuntu/zlib1g@1%3A1.2?distro=ubuntu-24.04&upstream=zlib",
            ("zlib", "1:1.2", "Ubuntu:24.04:LTS"),
        ),
        (
            "pkg:apk/alpine/libssl3@3.1-r0?distro=alpine-3.19.1&upstream=openssl",
            ("openssl", "3.1-r0", "Alpine:v3.19"),
        ),
        ("pkg:deb/debian/bash@5?distro=debian", ("debian/bash", "5", "deb")),
        ("pkg:npm/%40scope/left@1.0.0", ("@scope/left", "1.0.0", "npm")),
        ("pkg:maven/org.apache/log4j@2.0", ("org.apache:log4j", "2.0", "Maven")),
        ("pkg:golang/stdlib@go1.22.1", ("stdlib", "1.22.1", "Go")),
    ],
)
def test_a_package_is_named_as_advisories_name_it(purl, package):
    assert packages.parse_sbom(sbom_of(purl)) == [package]


@pytest.fixture
def scan(api, configured_tools):
    def run(*purls):
        objects.put("sbom", sbom_of(*purls))
        template = Template.objects.get(pk=api.version(setup="true").id)
        template.stored_images = msgspec.to_builtins([PinnedImage("", "image", sbom="sbom")])
        return scanner.scan(template)

    return run


def test_a_distributions_package_is_looked_up_by_its_source_in_its_release(scan, settings):
    purls = (
        "pkg:deb/debian/libc6@2.36-9?distro=debian-12&upstream=glibc",
        "pkg:deb/debian/bash@5?distro=debian-12",
    )
    with pytest.raises(StepFailed, match=r"^It has glibc 2.36-9 \(TEST-3, critical\)$"):
        scan(*purls)
    for settings.SCAN_IGNORES in (("test-3",), ("unfixed",)):
        assert scan(*purls).state == "passed"
    with pytest.raises(StepFailed, match="leaky"):
        scan("pkg:pypi/leaky@1.0")
    assert scan("pkg:pypi/leaky@1.1").detail == "Packages checked: 1. No finding"


@pytest.mark.parametrize(
    ("name", "advisory", "severity"),
    [
        ("GHSA-1", {"database_specific": {"severity": "MODERATE"}}, "medium"),
        ("UBUNTU-1", {"severity": [{"type": "Ubuntu", "score": "high"}]}, "high"),
        ("MAL-1", {}, "critical"),
        ("DSA-1", {}, "unknown"),
    ],
)
def test_a_vulnerability_without_a_score_uses_the_advisory_severity(name, advisory, severity):
    assert (
        osv.Vulnerability(
            osv.OsvPackage(), osv.AdvisoryGroup([name]), [osv.Advisory(name, **advisory)]
        ).severity
        == severity
    )


def test_packages_without_advisory_data_are_not_reported_as_passed(scan, settings, tmp_path):
    assert scan("pkg:npm/left@1")[::2] == ("KIMO_ADVISORIES has none for npm", "skipped")
    assert scan("pkg:generic/busybox@1").state == scan().state == "skipped"
    partly = scan("pkg:npm/left@1", "pkg:pypi/sound@1")
    assert partly.detail.endswith("Not checked: 1. KIMO_ADVISORIES has none for npm")
    assert not partly.columns["stored_images"][0]["scanned"]
    settings.REQUIRED_STEPS = {"scan"}
    with pytest.raises(StepFailed, match="requires a scan"):
        scan("pkg:npm/left@1", "pkg:pypi/sound@1")
    (
        (tmp_path / "osv-scanner/PyPI").mkdir(parents=True),
        (tmp_path / "osv-scanner/PyPI/all.zip").write_text("half"),
    )
    settings.ADVISORIES = tmp_path
    with pytest.raises(StepFailed):
        scan("pkg:pypi/sound@1")


@pytest.mark.parametrize(
    ("variable", "value", "read"),
    [
        ("KIMO_REGISTRY", "user:hunter2@", builds.registry),
        ("KIMO_REGISTRY", "user:hunter2@kimo/images", builds.registry),
        ("KIMO_SOURCE_REGISTRIES", "user:hunter2@docker.io", builds.source_registries),
        ("KIMO_SIGNING_KEY", "cosign.key", builds.trusted_keys),
        ("KIMO_REQUIRED_STEPS", "scan, boot", builds.required_steps),
        ("KIMO_OBJECTS", "s3://key:hunter2@bucket", config.object_storage),
    ],
)
def test_a_bad_setting_error_names_the_variable_and_hides_the_value(monkeypatch, variable, value, read):
    monkeypatch.setenv(variable, value)
    with pytest.raises(config.BadSetting, match=variable) as refused:
        read()
    assert "hunter2" not in str(refused.value)
