"""Tests that the local runtime runs a template's image as `docker run` would."""

import asyncio
import gzip
import os
import tarfile
from contextlib import closing

import httpx
import pytest

from environments.catalog.models import Template
from environments.runtime import current, layouts
from environments.runtime.local.containers.images import ImageCache, ImageConfig, UnpackedImage
from environments.runtime.spec import ImageSource
from kimo.config import builds
from tests.support.api import LOOPBACK_OPTIONS
from tests.support.needs import needs_containers, needs_egress, needs_many_users, on_local
from tests.support.registry import LOGIN, Registry, busybox_layer, entry, layer
from tests.support.runtimes import row_of
from tests.support.waiting import eventually, later

ACCOUNTS = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\napp:x:70:71::/nonexistent:/sbin/nologin\n",
    "etc/group": "root:x:0:\napp:x:71:\nextra:x:72:app\n",
}


def fetch_page(workload, path="/"):
    row = row_of(workload)
    return httpx.get(f"http://{row.pod_ip}:{row.pod_ports['web']}{path}", **LOOPBACK_OPTIONS).text


def cached_layers(settings):
    return {each.name: each.stat().st_ino for each in settings.HOME.path.glob("node/images/*/layers/*")}


@on_local
@needs_many_users
def test_an_images_entry_point_user_workdir_env_and_port_are_applied(api, runtime, registry):
    start = '#!/bin/sh\necho "$(id) $PWD $COLOUR $(stat -c %u .)" >index.html\nexec "$@"'
    files = layer(ACCOUNTS | {"start": start}, entry("srv", type=tarfile.DIRTYPE, uid=70, mode=0o700))
    config = {"Entrypoint": ["/start"], "Cmd": ["httpd", "-f", "-p", "80"], "WorkingDir": "/srv"}
    image = registry.push("site", [busybox_layer(), files], **config, User="app", Env=["COLOUR=red"])
    version = runtime.template(api, image=image, ports=[{"port": 80}], readiness={"path": "/"})
    assert version["images"][0]["pinned"].startswith(f"{registry.host}/site@sha256:")
    registry.push("site", [busybox_layer()], Cmd=["false"])  # The tag moves, and the version does not.
    instance = runtime.settle(api.instance(template=version["name"]), "Running")
    environment = runtime.settle(api.environment(template=version["name"]), "active")
    assert (
        fetch_page(instance)
        == fetch_page(environment)
        == "uid=70(app) gid=71(app) groups=72(extra) /srv red 70\n"
    )


@on_local
def test_root_needs_no_allow_list_and_is_unprivileged_on_the_host(api, runtime, registry):
    version = runtime.template(api, image=registry.push("plain", [busybox_layer()]), command="sleep 100")
    environment = runtime.settle(api.environment(template=version["name"]), "active")
    script = """id -u; mkdir /app && touch /bin/new mine; stat -c %u .
        for forbidden in 'mount -t tmpfs x /app' 'unshare -U true' 'ip link set lo down' 'touch /kimo/guest/x'
        do $forbidden 2>/dev/null && echo $forbidden; done; true"""
    assert runtime.output(environment, script) == "0\n0\n"
    assert (runtime.store / f"v1/{environment.id}/1/mine").stat().st_uid != 0
    assert runtime.output(runtime.session(api, template=version["name"]), "ls -d /app /bin/new || true") == ""
    environment.delete()
    runtime.settle(environment, "deleted")
    assert not (runtime.store / "v1" / environment.id).exists()


@on_local
def test_layers_are_shared_and_whiteouts_are_applied(api, runtime, registry, settings):
    base = [busybox_layer(), layer({"a/gone": "", "a/kept": "", "b/old": ""})]
    first = runtime.template(api, image=registry.push("first", base))
    before = cached_layers(settings)
    top = layer({"a/.wh.gone": "", "b/.wh..wh..opq": "", "b/new": ""})
    image = registry.push("second", [*base, top, top])
    registry.delete_blobs(base)  # A pull that asked for these blobs again would fail.
    second = runtime.template(api, image=image)
    assert len(cached_layers(settings).items() - before.items()) == 1
    for version, listing in ((first, "/a/gone /a/kept /b/old\n"), (second, "/a/kept /b/new\n")):
        assert runtime.output(runtime.session(api, template=version["name"]), "echo /a/* /b/*") == listing


@on_local
def test_no_entry_of_a_layer_reaches_the_machine(api, runtime, registry, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "passwd").write_text("secret:x:0:0::/:/bin/sh\n")
    hostile_layer = layer(
        {f"../../../../../../../../..{outside}/climbed": "", f"{outside}/absolute": ""},
        entry("link", type=tarfile.SYMTYPE, linkname=str(outside)),
        entry("link/through"),
        entry("etc", type=tarfile.SYMTYPE, linkname=str(outside)),
        entry("disk", type=tarfile.BLKTYPE, devmajor=254, mode=0o666),
    )
    image = registry.push(
        "traps", [busybox_layer(), hostile_layer], Volumes={"/link": {}, "/../../link/x": {}}
    )
    version = runtime.template(api, image=image, command="sleep 100")
    environment = runtime.settle(api.environment(template=version["name"]), "active")
    assert runtime.output(environment, "whoami; touch /link/written; test ! -e /disk") == "root\n"
    assert {each.name: each.read_text()[:6] for each in outside.iterdir()} == {"passwd": "secret"}


@on_local
def test_an_unusable_image_is_named_with_the_cause(api, runtime, registry, settings):
    missing = f"{registry.host}/missing:1"
    reason = runtime.template(api, "failed", image=missing, command="true")["reason"]
    assert (missing in reason, "manifest unknown" in reason) == (True, True)

    unlisted = runtime.settle(api.session({"image": "127.0.0.1:1/a", "command": "sleep 100"}), "failed")
    assert "127.0.0.1:1/a is not an image in a registry of KIMO_SOURCE_REGISTRIES" in unlisted["state_detail"]

    # Store a version as if its image had never been resolved.
    name = api.template()["name"]
    Template.objects.filter(name=name).update(stored_definition={"format": 1, "image": missing})
    for workload, state in (
        (api.environment(template=name), "failed"),
        (api.instance(template=name), "Failed"),
    ):
        reason = runtime.settle(workload, state)["reason"]
        assert (f"cannot be pulled (ErrImagePull: {missing}" in reason, "manifest unknown" in reason) == (
            True,
            True,
        )

    broken = registry.push("broken", [b"this is no archive" * 100])
    assert f"{registry.host}/broken@sha256" in runtime.template(api, "failed", image=broken)["reason"]
    unknown_user = registry.push("stranger", [busybox_layer()], User="ghost")
    assert "'ghost', which it does not have" in runtime.template(api, "failed", image=unknown_user)["reason"]


@on_local
def test_a_pull_shows_its_progress(api, runtime, registry):
    image = registry.push("large", [busybox_layer(), layer(entry("noise", os.urandom(3_000_000)))])
    with closing(current.workloads().watch()) as notices:
        next(notices)
        version = api.version(image=image)
        runtime.reconcile_until(version, lambda: runtime.pod(version))
        pod = next(pod for notice in notices for pod in notice.pods if pod.progress)
    assert pod.describe_status().startswith(f"Pulling {registry.host}/large@sha256:")


@on_local
def test_a_private_image_in_the_cache_is_not_run_without_its_login(
    api, other_org_api, runtime, registry, settings, monkeypatch, tmp_path
):
    with Registry(tmp_path) as private:
        monkeypatch.setenv("KIMO_SOURCE_REGISTRIES", private.host)
        settings.SOURCE_REGISTRIES = builds.source_registries()
        image = private.push("secret", [busybox_layer(), layer({"secret": "theirs"})])
        pinned = runtime.template(api, image=image, registry_auth=LOGIN)["images"][0]["pinned"]
        name = other_org_api.template()["name"]
        Template.objects.filter(name=name).update(stored_definition={"format": 1, "image": pinned})
        assert (
            "authentication required"
            in runtime.settle(other_org_api.session(template=name), "failed")["state_detail"]
        )


@on_local
def test_a_cached_private_layer_cannot_be_obtained_by_its_digest(
    api, other_org_api, runtime, registry, settings, monkeypatch, tmp_path
):
    layers = [busybox_layer(), layer({"secret": "theirs alone"})]
    claim = registry.push("claim", layers)
    registry.delete_blobs(layers[1:])
    with Registry(tmp_path) as private:
        monkeypatch.setenv("KIMO_SOURCE_REGISTRIES", f"{private.host},{registry.host}")
        settings.SOURCE_REGISTRIES = builds.source_registries()
        runtime.template(api, image=private.push("secret", layers), registry_auth=LOGIN)
    assert "blob" in runtime.template(other_org_api, "failed", image=claim)["reason"]


@on_local
def test_the_volumes_of_an_image_must_fit_its_tier(api, runtime, registry):
    folders = ["/" + "/".join("v" * depth) for depth in range(1, 11)]
    files = gzip.compress(layer({f"{folders[-1][1:]}/large": bytes(30 * 2**20)}))
    image = registry.push("nested", [busybox_layer(), files], Volumes={each: {} for each in folders})
    version = runtime.template(api, image=image, command="sleep 100")
    environment = api.environment(template=version["name"])
    runtime.reconcile_until(environment, lambda: "need more disk than its tier has" in environment["reason"])
    assert 200 < len(list(runtime.store.glob(f"v1/{environment.id}/**/large"))) * 30 < 256


@on_local
@needs_egress
def test_a_containerfile_builds_and_runs_with_no_registry_of_kimos(
    api, other_org_api, runtime, registry, settings
):
    base = registry.push("base", [busybox_layer(), layer(ACCOUNTS)])
    containerfile = f"""FROM {base}
        RUN mkdir /srv && chown app /srv && wget -qO /srv/index.html "$PIP_INDEX_URL/greet/"
        USER app
        WORKDIR /srv
        CMD echo " $(whoami) ${{PIP_INDEX_URL:-unset}}" >/srv/who; exec httpd -f -p 80"""
    version = runtime.template(api, containerfile=containerfile, ports=[{"port": 80}])
    instance = runtime.settle(api.instance(template=version["name"]), "Running")
    assert ("greet-1.0" in fetch_page(instance), fetch_page(instance, "/who")) == (True, " app unset\n")
    assert [each.name for each in settings.HOME.path.glob(f"store/images/v1/{version.id}")] == [version.id]
    borrowed = other_org_api.session({"image": version["images"][0]["pinned"]})
    assert "not an image in a registry" in runtime.settle(borrowed, "failed")["state_detail"]


def test_a_built_layer_must_match_its_digest(tmp_path):
    (tmp_path / "blobs/sha256").mkdir(parents=True)
    (tmp_path / "blobs/sha256" / ("0" * 64)).write_text("forged")
    with pytest.raises(layouts.InvalidImage, match="does not have its digest"):
        layouts.verify_digests(tmp_path)


def test_pods_share_a_pull_and_only_unused_images_are_collected(tmp_path):
    pulls = []

    async def pull(request):
        pulls.append(name := request.name)
        await asyncio.sleep(0.01)
        for each in ("shared", name):
            (request.layers / each).mkdir(exist_ok=True)
        return UnpackedImage(["shared", name], ImageConfig())

    async def use(name):
        async with cache.use(name, ImageSource(), lambda line: None):
            pass

    async def layers_after(seconds):
        with later(seconds):
            await cache.collect(unused_s=100)
        return sorted(each.name for each in tmp_path.glob("*/layers/*"))

    async def scenario():
        await asyncio.gather(use("old"), use("old"))
        async with cache.use("busy", ImageSource(), lambda line: None):
            assert await layers_after(0) == ["busy", "old", "shared"]
            assert await layers_after(200) == ["busy", "shared"]
        assert await layers_after(200) == []

    (tmp_path / "of-another-format").mkdir()
    cache = ImageCache(tmp_path, "ids", pull)
    asyncio.run(scenario())
    assert (pulls, (tmp_path / "of-another-format").exists()) == (["old", "busy"], False)


@on_local
@needs_containers
def test_a_pod_leaves_no_file_and_no_process(api, runtime, settings):
    before = runtime.descendants()
    session = runtime.session(api, {"egress": True})
    runtime.output(session, "mkdir -p /app/shut && chmod 0 /app/shut; setsid sleep 100 >/dev/null &")
    folder = settings.HOME.path / "node/files" / runtime.pod(session).uid
    eventually(lambda: "zombie" not in {each.status() for each in runtime.descendants()})
    assert runtime.descendants() - before
    assert list(folder.glob("*/upper/app"))
    session.delete()
    runtime.settle(session, "stopped")
    eventually(lambda: runtime.descendants() <= before)
    assert not folder.exists()
