"""Tests of the path from a Containerfile or an image name to a pod, with real tools and registries."""

import asyncio
import base64
import json

import httpx
import pytest

from environments.builds import step_pods
from environments.catalog import lifecycle as catalog
from environments.catalog.models import Context, Template
from environments.controller import guests
from environments.guest.client import Command
from environments.runtime import current
from environments.runtime.spec import BUILDER
from kimo.core.storage import objects
from kimo.ops.retention import delete_old
from tests.cluster.node.images import MANIFEST
from tests.environments.snapshots.folders import stored_objects
from tests.support.api import LOOPBACK_OPTIONS, expect, status_and_code
from tests.support.build_services import FROM_BUSYBOX, fake_pip_install
from tests.support.cluster_tests import assume
from tests.support.needs import on_kubernetes, on_local
from tests.support.runtimes import reconcile
from tests.support.waiting import eventually, later


@pytest.fixture
def no_scan(configured_tools, monkeypatch, tmp_path):
    """Hide syft from PATH, because it is the slowest step and most tests do not need it."""
    for tool in ("skopeo", "cosign"):
        (tmp_path / tool).symlink_to(configured_tools.folder / "bin" / tool)
    monkeypatch.setenv(
        "PATH", configured_tools.environ["PATH"].replace(str(configured_tools.folder / "bin"), str(tmp_path))
    )


@pytest.fixture
def busybox_definition(api, configured_tools):
    async def chunks():
        yield configured_tools.busybox_context()

    context = asyncio.run(catalog.add_context(api.read("me")["organization"], chunks())).digest
    return lambda lines: {"containerfile": f"{FROM_BUSYBOX}\n{lines}", "context": context}


def test_scan_fails_an_image_with_a_vulnerable_package_and_names_the_package(
    api, runtime, busybox_definition
):
    good = api.create("templates", name="app")
    version = runtime.template(api, "failed", name="app", **busybox_definition(fake_pip_install("leaky")))
    assert version["reason"] == "The step scan failed: It has leaky 1.0 (TEST-1, critical)"
    assert list(version.steps().values()) == ["passed", "skipped", "passed", "failed", *["skipped"] * 3]
    (finding,) = api.all(f"{version.path}/findings")
    assert (finding["package"], finding["fixed_in"], finding["blocks"]) == ("leaky", "1.1", True)
    assert "pkg:pypi/leaky@1.0" in [
        each.get("purl") for each in api.read(f"{version.path}/sbom")["components"]
    ]
    assert api.read("templates/app")["id"] == good["id"]
    pinned = {"template": f"app@{version['digest']}"}
    assert status_and_code(api.post("sessions", json=pinned)) == (409, "invalid_state_transition")
    eventually(lambda: not runtime.leftovers(version.id))


def test_an_image_whose_signature_does_not_verify_is_not_run(
    api, runtime, configured_tools, busybox_definition, no_scan, settings
):
    server = 'WORKDIR /srv\nRUN echo built >index.html\nCMD exec httpd -f -p "$PORT"'
    definition = {
        **busybox_definition(server),
        "ports": [{"port": 8000}],
        "readiness": {"path": "/"},
    }
    version = runtime.template(api, **definition, pool_size=1, files={"other": ""})
    (image,), name = version["images"], version["name"]
    (configured_tools.folder / ".docker").mkdir(exist_ok=True)
    configured_tools.cosign(
        "login",
        configured_tools.hosts[0],
        "-u",
        configured_tools.login["username"],
        "-p",
        configured_tools.login["password"],
    )
    options = ("--key=cosign.pub", "--insecure-ignore-tlog", "--new-bundle-format=false")
    assert configured_tools.cosign("verify", *options, image["pinned"]).returncode == 0
    runtime.fill_pools(1)

    settings.TRUSTED_KEYS = configured_tools.new_key("other")
    session, instance, environment = (
        api.session(template=name),
        api.instance(template=name),
        api.environment(template=name),
    )
    for workload, state in ((session, "failed"), (instance, "Failed"), (environment, "failed")):
        runtime.settle(workload, state)
        assert "does not verify" in workload.trace()[-1]["reason"]
        assert not runtime.pod(workload)

    settings.TRUSTED_KEYS = configured_tools.folder / "cosign.pub"
    assert runtime.settle(api.instance(template=name), "Running")
    (stored,) = Template.objects.get().stored_images
    Template.objects.update(
        stored_images=[stored | {"pinned": f"{configured_tools.base.rpartition(':')[0]}@sha256:{'0' * 64}"}]
    )
    assert "does not verify" in runtime.settle(api.session(template=name), "failed")["state_detail"]


def test_a_build_has_no_credential_and_says_why_it_fails(
    api, runtime, configured_tools, busybox_definition, settings
):
    version = api.version(**busybox_definition("RUN sleep 100"))
    runtime.reconcile_until(version, lambda: "RUN sleep 100" in version.log())
    # Inspect the pod as a process that has escaped buildah's chroot would see it.
    guest = Template.objects.get().progress["guest"]
    hidden = f"{settings.HOME.path} /kimo/guest {configured_tools.folder}"
    inspect_script = f"cat /proc/*/environ *.*; env; ls {hidden} 2>&1; cat /proc/self/uid_map"
    command = Command("look", ["sh", "-c", inspect_script], {}, "", 2**20)
    client = guests.get_client(step_pods.pod_ref(Template.objects.get(), BUILDER), guest)
    output = asyncio.run(client.start(guest["boot"], command, linger_s=5)).stdout.data.decode(
        errors="replace"
    )
    assert "unqualified-search-registries" in output
    assert output.count("No such file or directory") == 3
    assert not [
        secret
        for secret in (configured_tools.login["password"], "key-password", "KIMO_REGISTRY")
        if secret in output
    ]
    assert int(output.split()[-1]) <= 2**16  # Outside a user namespace, the map has every id.
    version.do("cancel")
    failed = runtime.template(api, "failed", **busybox_definition("RUN echo why >&2; exit 7"))
    assert "exit status 7" in failed["reason"]
    assert ": RUN echo why >&2; exit 7\nwhy\n" in failed.log()


@on_local
def test_a_build_is_cancelled_or_runs_out_of_time_and_leaves_no_pod(api, runtime, configured_tools, settings):
    endless = {"containerfile": f"FROM {configured_tools.base}\nRUN echo begun && sleep 1000"}
    cancelled, late = api.version(**endless), api.version(**endless)
    waiting = api.instance(template=cancelled["name"])
    assert status_and_code(api.post("sessions", json={"template": late["name"]})) == (
        409,
        "invalid_state_transition",
    )
    for version in (cancelled, late):
        runtime.reconcile_until(version, lambda version=version: "\nbegun" in version.log())
    cancelled.do("cancel")
    assert "Cancelled" in runtime.settle(waiting, "Failed")["reason"]
    with later(settings.BUILD_DEADLINE_S):
        assert "timed out after 1800 s" in runtime.settle(late, "failed")["reason"]
    for version in (runtime.settle(cancelled, "failed"), late):
        assert (version.steps()["build"], runtime.leftovers(version.id)) == ("failed", [])


@on_local
def test_symlinks_in_an_image_cannot_redirect_a_mount_to_the_host(
    api, runtime, configured_tools, no_scan, tmp_path
):
    links = {"/srv/flag": f"/oldroot{tmp_path}/made", "/machine": tmp_path, "/kimo": tmp_path}
    link_commands = " && ".join(f"ln -s {target} {link}" for link, target in links.items())
    containerfile = f"FROM {configured_tools.base}\nRUN mkdir /srv && echo kept >/srv/note && {link_commands}"
    command = "cat /srv/flag /srv/note; ls /machine/ 2>&1; id -u; exec sleep 100"
    version = runtime.template(
        api, containerfile=containerfile, command=command, flag_file="/srv/flag", user=1000
    )
    instance = runtime.settle(api.instance(template=version["name"]), "Running")
    # The mount at /kimo/debug follows the link within the container, so /machine has that folder alone.
    expected = f"{instance['flag']}\nkept\ndebug\n1000\n"
    eventually(lambda: api.read(f"{instance.path}/logs")["logs"] == expected)
    assert runtime.output(runtime.session(api, template=version["name"]), "ls /kimo") == "guest\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cosign", "skopeo"]


@on_kubernetes
def test_a_builder_has_a_user_namespace_no_shared_volume_and_a_namespace_that_admits_it(
    api, runtime, configured_tools, settings
):
    reconcile(version := api.version(containerfile=f"FROM {configured_tools.base}"))
    (pod,) = runtime.namespace.get("pods", f"-lkimo.dev/owner={version.id}", "--all-namespaces")
    assert pod["metadata"]["namespace"] == runtime.namespace.build_namespace
    assert (pod["spec"]["hostUsers"], pod["spec"]["automountServiceAccountToken"]) == (False, False)
    assert "persistentVolumeClaim" not in json.dumps(pod["spec"])
    assert "imagePullSecrets" not in pod["spec"]
    (policy,) = runtime.namespace.get("networkpolicies", f"-lkimo.dev/owner={version.id}", "--all-namespaces")
    assert (
        runtime.namespace.name
        in policy["spec"]["ingress"][0]["from"][0]["namespaceSelector"]["matchLabels"].values()
    )
    settings.KUBERNETES = settings.KUBERNETES | {"build_namespace": ""}
    current.workloads.cache_clear()
    assert "violates PodSecurity" in runtime.template(api, "failed", containerfile="FROM scratch")["reason"]


@on_kubernetes
def test_a_given_image_is_pinned_and_pulled_with_its_owners_login_alone(
    api, runtime, configured_tools, no_scan
):
    refused = runtime.template(api, "failed", image=configured_tools.private_image)
    assert refused["reason"].startswith("The step resolve failed: skopeo:")
    version = api.version(image=configured_tools.private_image, registry_auth=configured_tools.login)
    first_digest = version["digest"]
    (image,) = runtime.settle(version, "ready")["images"]
    assert (image["given"], image["signed"], image["scanned"]) == (
        configured_tools.private_image,
        True,
        False,
    )
    assert version["digest"] != first_digest
    assert {"name": "sbom", "state": "skipped", "detail": "Install syft"} in version["steps"]
    session = runtime.session(api, template=f"{version['name']}@{first_digest}")
    (pod,) = runtime.namespace.get("pods", f"-lkimo.dev/owner={session.id}")
    assert pod["spec"]["containers"][0]["image"] == image["pinned"]
    assert "@sha256:" in image["pinned"]
    assert base64.b64encode(configured_tools.login["password"].encode()).decode() not in json.dumps(
        api.read(version.path)
    )


def test_the_user_gets_an_account_in_an_image_that_has_none_for_it(api, runtime, busybox_definition, no_scan):
    accounts = "RUN mkdir -p /etc && echo 'user:x:70:70::/srv:/bin/false' >/etc/passwd"
    version = runtime.template(api, **busybox_definition(accounts), user=1000)
    session = runtime.session(api, template=version["name"])
    script = 'whoami; id -u user; grep -c ":$HOME:/bin/sh$" /etc/passwd'
    assert runtime.output(session, script) == "user1000\n70\n1\n"


@on_kubernetes
def test_the_boot_step_spares_later_pods_the_search_for_their_user(api, runtime, busybox_definition, no_scan):
    assume(user_namespaces=True)
    version = runtime.template(api, **busybox_definition("USER 70:71"), command=["sleep", "600"])
    environment = runtime.settle(api.environment(template=version["name"]), "active")
    (pod,) = runtime.namespace.get("pods", f"-lkimo.dev/owner={environment.id},kimo.dev/role=main")
    (chown,) = pod["spec"]["initContainers"]
    assert {"name": "OWNER", "value": "70:71"} in chown["env"]


@on_local
def test_a_rebuild_applies_the_current_scan_threshold(api, runtime, configured_tools, settings):
    first = runtime.template(api, containerfile=f"FROM {configured_tools.base}\n{fake_pip_install('creaky')}")
    assert "Findings: 1, none blocking" in first.log()
    assert [each["severity"] for each in api.all(f"{first.path}/findings")] == ["low"]
    again = api.post("templates", json={"name": first["name"], "containerfile": first["containerfile"]})
    assert expect(again, 200)["id"] == first.id
    settings.SCAN_FAILS_ON = "low"
    second = runtime.settle(type(first)(api, first.do("rebuild", 201)), "failed", 120)
    assert ("creaky" in second["reason"], first["state"]) == (True, "ready")


def test_without_a_user_namespace_only_staff_may_build(
    api, staff, configured_tools, runtime, settings, monkeypatch
):
    assert current.workloads().confines_builders()
    monkeypatch.setattr(type(current.workloads()), "confines_builders", lambda _: False)
    body = {"name": "a", "containerfile": "FROM scratch"}
    assert status_and_code(api.post("templates", json=body)) == (403, "forbidden")
    assert expect(staff.post("templates", json=body), 201)["state"] == "building"


def test_a_context_is_kept_for_a_day_or_as_long_as_a_template(staff, configured_tools, busybox_definition):
    version = staff.version(**busybox_definition(""))
    unused = Context.objects.create(
        organization=Context.objects.get().organization, size_bytes=1, is_stored=True
    )
    objects.put(unused.key, b"x")
    with later(86401):
        delete_old()
    assert list(stored_objects("contexts")) == [Context.objects.get().key] != [unused.key]
    version.do("cancel")
    with later(86401):
        delete_old()
    assert stored_objects("contexts") == {}


@on_local
def test_a_multi_platform_image_is_pinned_to_the_configured_architecture(
    api, runtime, configured_tools, no_scan, settings
):
    with httpx.Client(
        base_url=f"http://{configured_tools.hosts[1]}/v2/private/manifests/", **LOOPBACK_OPTIONS
    ) as registry:
        manifest = registry.get("1", headers={"Accept": MANIFEST})
        entry = {
            "mediaType": MANIFEST,
            "digest": manifest.headers["Docker-Content-Digest"],
            "size": len(manifest.content),
        }
        index = {
            "schemaVersion": 2,
            "manifests": [entry | {"platform": {"os": "linux", "architecture": settings.ARCHITECTURE}}],
        }
        registry.put(
            "many", json=index, headers={"Content-Type": "application/vnd.oci.image.index.v1+json"}
        ).raise_for_status()
    image = f"{configured_tools.hosts[1]}/private:many"
    version = runtime.template(api, image=image, services=[{"name": "db", "command": "sleep 100"}])
    assert version["images"][0]["pinned"].endswith(entry["digest"])
    settings.ARCHITECTURE = "riscv64"
    assert "no image for linux/riscv64" in runtime.template(api, "failed", image=image)["reason"]


@on_kubernetes
def test_a_build_records_the_images_volumes(api, runtime, busybox_definition, no_scan):
    version = runtime.template(api, **busybox_definition("VOLUME /data"), boot_check=False)
    assert Template.objects.get(pk=version.id).main_image.volumes == ("/data",)
