"""On Kubernetes, an environment keeps the VOLUME folders of its images."""

import json
import subprocess

import pytest

from environments.builds import skopeo
from environments.builds.outcomes import StepFailed
from environments.catalog.models import Template
from environments.runtime import layouts
from environments.runtime.kubernetes import accounts, image_volumes
from kimo.config import builds
from kimo.stack import programs
from tests.cluster.node.images import BUSYBOX
from tests.support.cluster_tests import assume
from tests.support.needs import on_kubernetes
from tests.support.registry import Registry, busybox_layer, layer
from tests.support.waiting import eventually

IDLE = {"command": ["sleep", "600"], "ports": [], "boot_check": False}


@pytest.fixture
def push(stand_in, settings, monkeypatch, tmp_path):
    """Yield a function that pushes an image with those VOLUME folders to a registry that Kimo may read."""
    (tmp_path / "skopeo").symlink_to(programs.container_tools()[2])
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with Registry(tmp_path, is_private=False) as registry:
        monkeypatch.setenv("KIMO_SOURCE_REGISTRIES", registry.host)
        settings.SOURCE_REGISTRIES = builds.source_registries()
        layers = [busybox_layer(), layer({"data/rows": "given\n"})]
        yield lambda *folders: registry.push(
            "db", layers, Env=["PATH=/bin"], Volumes={each: {} for each in folders}
        )


def mentions_volumes(runtime, workload):
    (pod,) = runtime.namespace.get("pods", f"-lkimo.dev/owner={workload.id},kimo.dev/role=main")
    return any(word in json.dumps(pod["spec"]) for word in ("image-volumes/", "tools"))


@on_kubernetes
@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize(("has_own_users", "helper"), [(True, None), (False, BUSYBOX)])
def test_volumes_begin_with_the_images_files_and_survive_sleep(
    api, runtime, push, settings, has_own_users, helper, is_listed
):
    settings.SOURCE_REGISTRIES = settings.SOURCE_REGISTRIES if is_listed else ()
    assume(user_namespaces=has_own_users)
    settings.HELPER_IMAGE = helper or settings.HELPER_IMAGE
    image = push("/data/", "em pty\\040", "/workspace", "/kimo/guest")
    command = ["sh", "-c", "echo ran >>/data/rows; cp /data/rows /workspace/seen; exec sleep 600"]
    version = runtime.template(api, image=image, services=[{"name": "db", "command": command}], **IDLE)
    environment = runtime.settle(api.environment(template=version["name"]), "active")
    runtime.output(environment, "echo written >>/data/rows; cd /em*040; echo new >file")
    eventually(lambda: runtime.output(environment, "cat seen || true") == "given\nran\n")

    environment.do("suspend")
    runtime.reconcile_until(environment, lambda: not runtime.pod(environment))
    environment.do("wake")
    assert not runtime.settle(environment, "active")["problem"]
    assert runtime.output(environment, "cat /data/rows /em*040/file") == "given\nwritten\nnew\n"
    eventually(lambda: runtime.output(environment, "cat seen") == "given\nran\nran\n")

    assert not mentions_volumes(runtime, runtime.settle(api.session(template=version["name"]), "running"))
    environment.delete()
    runtime.reconcile_until(environment, lambda: not (runtime.store / "v1" / environment.id).exists())


@on_kubernetes
def test_a_version_fails_if_its_images_config_cannot_be_read(api, runtime, push, monkeypatch):
    def read_all_but_config(runner, *arguments, given, read=skopeo.read):
        if "--config" in arguments:
            raise StepFailed("The registry is busy")
        return read(runner, *arguments, given=given)

    monkeypatch.setattr(skopeo, "read", read_all_but_config)
    version = runtime.settle(api.version(image=push("/data"), **IDLE), "failed")
    assert "The registry is busy, for the image" in version["reason"]


@on_kubernetes
def test_a_version_that_was_stored_without_volumes_finds_them(api, runtime, push):
    version = runtime.template(api, image=push("/data"), **IDLE)
    (stored,) = Template.objects.get(pk=version.id).stored_images
    assert stored.pop("volumes") == ["/data"]
    Template.objects.filter(pk=version.id).update(stored_images=[stored])
    environment = runtime.settle(api.environment(template=version["name"]), "active")
    runtime.output(environment, "echo written >>/data/rows")
    (kept,) = (runtime.store / "v1" / environment.id / "image-volumes").iterdir()
    assert (kept / "rows").read_text() == "given\nwritten\n"


@on_kubernetes
def test_a_spare_that_finds_volumes_is_replaced_by_one_that_keeps_them(api, runtime, push, settings):
    settings.SOURCE_REGISTRIES = ()
    version = runtime.template(api, image=push("/data"), pool_size=1, pool_for="environments", **IDLE)
    runtime.fill_pools(1)
    environment = runtime.settle(api.environment(template=version["name"]), "active")
    assert environment["start"] == "warm"
    runtime.output(environment, "echo written >>/data/rows")
    (kept,) = (runtime.store / "v1" / environment.id / "image-volumes").iterdir()
    assert (kept / "rows").read_text() == "given\nwritten\n"


@on_kubernetes
def test_an_image_that_is_known_to_have_no_volumes_needs_no_init_container(api, runtime, push):
    version = runtime.template(api, image=push(), **IDLE)
    assert not mentions_volumes(runtime, runtime.settle(api.environment(template=version["name"]), "active"))


@on_kubernetes
@pytest.mark.parametrize("is_listed", [True, False])
def test_too_many_volumes_fail_an_environment(api, runtime, push, settings, is_listed):
    settings.SOURCE_REGISTRIES = settings.SOURCE_REGISTRIES if is_listed else ()
    version = runtime.template(api, image=push(*map(str, range(40))), **IDLE)
    environment = runtime.settle(api.environment(template=version["name"]), "failed")
    assert "more than 32 volumes" in environment["reason"]


def test_declared_folders_are_made_absolute_and_unusable_ones_left_out():
    declared = dict.fromkeys(["b/", "//a", "/../a", "/", "/..", "/nul\0"])
    assert layouts.parse_volumes(json.dumps({"config": {"Volumes": declared}}).encode()) == ("/a", "/b")
    assert layouts.parse_volumes(b'{"config": null}') == layouts.parse_volumes(b'{"config": {}}') == ()
    with pytest.raises(layouts.InvalidImage):
        layouts.parse_volumes(b'{"config": {"Volumes": 1}}')


@pytest.mark.parametrize(
    ("source", "folder", "rest", "expected"),
    [
        ("/var/lib/docker/volumes/1f/_data", "/data", "rw - ext4 /dev/vda rw", True),
        (
            "/var/lib/kubelet/pods/1f/volumes/kubernetes.io~empty-dir/a",
            "/data",
            "rw - ext4 /dev/vda rw",
            False,
        ),
        ("/", "/usr", "rw,noatime - 9p none rw", True),
        ("/", "/usr", "ro - 9p none ro", False),
        ("/", "/", "rw - 9p none rw", False),
        ("/1f-hosts", "/etc/passwd", "rw - virtiofs none rw", False),
        ("/", "/tmp", "rw - tmpfs none rw", False),
    ],
)
def test_only_a_container_runtimes_mount_of_a_volume_counts_as_one(source, folder, rest, expected):
    script = image_volumes.CHECK_VOLUMES + 'is_image_volume "$@"'
    assert (subprocess.run(["sh", "-c", script, "sh", source, folder, rest]).returncode == 0) is expected


def test_a_copy_that_fails_is_not_used_and_is_made_again(tmp_path):
    tools, source, copy = (tmp_path / name for name in ("tools", "source", "copy"))
    tools.mkdir()
    source.mkdir()
    source.chmod(0o710)
    (source / "rows").write_bytes(bytes(2**16))
    script = accounts.COPY_SHELL + image_volumes.COPY_TOOLS
    subprocess.run(["sh", "-c", script, "sh", image_volumes.COPY_VOLUMES], cwd=tools, check=True)

    def run(file_blocks):
        command = ["sh", "-c", f'trap "" XFSZ; ulimit -f {file_blocks}; exec ./run "$@"', "sh", source, copy]
        return subprocess.run(command, cwd=tools).returncode

    assert (run(1), copy.exists()) == (1, False)
    assert (run(1000), (copy / "rows").stat().st_size, copy.stat().st_mode & 0o777) == (0, 2**16, 0o710)
