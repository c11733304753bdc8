"""Which users a guest can act as, in images and on clusters of each sort."""

import asyncio

import pytest

from environments.guest.channel import OnlyOneUser
from environments.guest.client import Command
from environments.kinds.sandboxes.models import Session
from environments.runs.users import explain_single_user
from environments.runtime.features import ClusterFeatures
from environments.runtime.kubernetes import manifests, users
from environments.runtime.kubernetes.manifests import ClusterConfig
from environments.runtime.spec import Limits, Owner, PodRef, PodSpec
from kimo.config import builds
from kimo.core.db.ids import random_label
from tests.cluster.node import real_users
from tests.support.cluster_tests import assume
from tests.support.needs import need, needs_many_users, on_kubernetes, on_local
from tests.support.registry import Registry, busybox_layer, layer
from tests.support.runtimes import row_of
from tests.support.waiting import eventually

ACCOUNTS = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\napp:x:70:70::/srv:/bin/sh\nguest:x:405:100::/:/bin/false\n",
    "etc/group": "root:x:0:\napp:x:70:\nusers:x:100:\ndata:x:500:app\n",
}


def output_as(guest, user, script):
    command = Command(random_label(8), ["sh", "-c", script], {}, "", limit=1000)
    return asyncio.run(
        guest.as_user(user).start(asyncio.run(guest.hello()), command, linger_s=20)
    ).stdout.data


@needs_many_users
def test_an_image_with_only_busybox_runs_its_command_and_each_call_as_their_users(
    api, runtime, settings, monkeypatch, tmp_path
):
    if runtime.name == "kubernetes":
        need(real_users.is_possible(), "A stand-in node has many users only as root")
        assume(user_namespaces=True)
    with Registry(tmp_path, is_private=False) as registry:
        monkeypatch.setenv("KIMO_SOURCE_REGISTRIES", registry.host)
        settings.SOURCE_REGISTRIES = builds.source_registries()
        image = registry.push("app", [busybox_layer(), layer(ACCOUNTS)], Env=["PATH=/bin"])
        version = runtime.template(api, image=image, user=70, command="whoami >first; exec sleep 600")
        guest = row_of(runtime.session(api, template=version["name"])).guest
    eventually(lambda: output_as(guest, "", "cat first") == b"app\n")
    script = "whoami; id -g; id -G | grep -c 500"
    assert [output_as(guest, user, script).split() for user in ("", "user", "app", "guest", "root")] == [
        *[[b"app", b"70", b"1"]] * 3,
        [b"guest", b"100", b"0"],
        [b"root", b"0", b"0"],
    ]


@on_local
@needs_many_users
def test_the_default_user_has_the_templates_capabilities_and_no_others(api, runtime, settings):
    settings.ALLOWED_CAPABILITIES = ["NET_BIND_SERVICE"]
    guest = row_of(runtime.session(api, {"capabilities": ["NET_BIND_SERVICE"]})).guest
    script = "grep -E 'Cap(Prm|Eff|Amb)' /proc/self/status | cut -f2"
    assert output_as(guest, "", script) == b"0000000000000400\n" * 3
    assert output_as(guest, "nobody", script) == b"0000000000000000\n" * 3


@on_local
@needs_many_users
def test_the_guest_of_an_environment_or_an_instance_is_not_root(api, runtime):
    for workload, state in ((api.environment(), "active"), (api.instance(), "Running")):
        assert runtime.output(runtime.settle(workload, state), "stat -c %u /proc/$PPID") == "1000\n"


@on_kubernetes
def test_a_restricted_cluster_refuses_other_users_with_the_cause(api, runtime):
    assume(user_namespaces=False, user_namespace_problem="The kubelet refused one")
    with runtime.restricted():
        runtime.session(api)
    guest = Session.objects.get().guest
    assert output_as(guest, "user", "id -u") == b"1000\n"
    with pytest.raises(OnlyOneUser, match="'root'"):
        output_as(guest, "root", "id -u")
    with pytest.raises(OnlyOneUser):
        asyncio.run(guest.as_user("root").inspect("/"))
    assert "The kubelet refused one" in explain_single_user()


@pytest.mark.parametrize(
    ("fields", "starts_as_root"),
    [
        ({"user": 70, "command": ("sh", "-c", "serve")}, True),
        ({"image_account": (70, 71), "image_passwd": "app:x:70:71::/:/bin/sh", "command": ("serve",)}, True),
        ({"user": 70, "command": ("serve",)}, False),  # The image may have no shell.
        ({"user": 70, "image_passwd": "app:x:70:71::/:/bin/sh", "command": ()}, False),
        ({"command": ("sh", "-c", "serve")}, False),
        ({"user": 70, "command": ("sh", "-c", "serve"), "switches_users": False}, False),
    ],
)
def test_a_container_starts_as_root_only_if_it_can_be_made_to_change_to_its_user(fields, starts_as_root):
    ref, fields = PodRef(Owner("session", "a", "")), {"switches_users": True} | fields
    spec = PodSpec(ref=ref, image="b", limits=Limits(1, 64, 64), **fields)
    spec = users.adapt(spec, ClusterFeatures(user_namespaces=True))
    (main,) = manifests.pod(spec, ClusterConfig("a", "b", "c", "d"))["spec"]["containers"]
    assert (main["securityContext"].get("runAsUser") == 0) is starts_as_root
    assert (tuple(main.get("command", ())) != spec.command) is starts_as_root
