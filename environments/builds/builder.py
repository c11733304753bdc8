"""Builds a Containerfile in a pod that has no credential and no shared volume, and pushes the image."""

import asyncio
import os
import shutil
from collections.abc import Iterable
from contextlib import aclosing
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from django.conf import settings

from environments.builds import base_images, skopeo, step_pods, tools
from environments.builds.outcomes import StepFailed, StepResult, StepWaiting, image_columns
from environments.catalog import contexts, registries
from environments.catalog.models import BUILT_IMAGE, PinnedImage, Template
from environments.catalog.pods import IDLE_COMMAND
from environments.guest import bundle
from environments.guest.client import Guest, Location
from environments.nodes.cluster_tests.reconciler import ensure_builds_test
from environments.runtime import layouts, seeds
from environments.runtime.spec import (
    BUILDER,
    BUILDER_CAPABILITIES,
    MACHINE_HOST,
    Limits,
    PodSpec,
    is_loopback,
)
from kimo.core.networks import PUBLIC_REGISTRIES

SCRIPT = Path(__file__).with_name("build.sh")


def build(template: Template) -> StepResult:
    """Run the `build` step: build the Containerfile in a pod, check the image, and push or store it."""
    if not settings.REGISTRY and settings.RUNTIME != "local":
        raise StepFailed("KIMO_REGISTRY is no longer set")
    has_sandbox = settings.RUNTIME == "kubernetes" and settings.KUBERNETES["build_runtime_class"]
    # With KIMO_BUILD_ISOLATION=none, the operator lets staff build with no confinement at all.
    if has_sandbox and (settings.KUBERNETES["user_namespaces"] or not template.by_staff):
        _check_sandbox()
    argv = ["sh", SCRIPT.name, "unconfined" if template.by_staff or has_sandbox else "confined"]
    guest = step_pods.run_command(template, _pod_spec(template), argv, partial(_send_sources, template))
    with tools.open_runner(template) as runner:
        archive, layout = runner.folder / "image.tar", runner.folder / "image"
        asyncio.run(_download_image(runner, guest, archive))
        layouts.unpack(archive, layout)
        layouts.check_image(layout, runner.check_can_continue)
        volumes = None if settings.RUNTIME == "local" else layouts.read_volumes(layout)
        pinned = skopeo.push(runner, layout.name) if settings.REGISTRY else _store_locally(template, layout)
    columns = {
        **image_columns([PinnedImage(BUILT_IMAGE, pinned, volumes=volumes)]),
        "digest": template.definition.digest([pinned]),
    }
    return StepResult(f"{'Pushed' if settings.REGISTRY else 'Stored'} as {pinned}", columns)


def _check_sandbox() -> None:
    """Raise `StepFailed` if the builders' RuntimeClass has failed its test, or StepWaiting if untested."""
    test = ensure_builds_test()
    if test.passed is None:
        raise StepWaiting(
            "Kimo is still testing whether KIMO_BUILD_RUNTIME_CLASS is a sandbox. "
            "If that takes more than a few minutes, `kimo doctor` tells the operator why"
        )
    if not test.passed:
        raise StepFailed(f"The builders' sandbox has failed its test. {test.problem}")


def _pod_spec(template: Template) -> PodSpec:
    """Return the spec of the builder pod, which idles until its guest is told to run the build script."""
    return bundle.add_standalone_guest(
        PodSpec(
            ref=step_pods.pod_ref(template, BUILDER),
            image=settings.BUILD_IMAGE,
            command=IDLE_COMMAND,
            limits=Limits(*settings.BUILD_SIZE),
            scratch={},
            user=0,
            capabilities=BUILDER_CAPABILITIES,
            egress=True,
            extra_egress=settings.BUILD_NETWORKS,
            extra_hosts=_private_registries(),
            restart=False,
            grace_s=1,
        )
    )


def _store_locally(template: Template, layout: Path) -> str:
    """Verify an image's digests, move its layout durably into Kimo's home, and return `repository@digest`."""
    (entry,) = layouts.parse(layouts.read_json(layout / "index.json"), layouts.LayoutIndex).manifests
    layouts.verify_digests(layout)
    target = registries.layout_path(template)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(target, ignore_errors=True)
    shutil.move(layout, target)
    os.sync()
    return f"{registries.repository_of(template)}@{entry.digest}"


def _private_registries() -> tuple[tuple[str, int], ...]:
    """Return the host and port of each registry that the operator has added to the public ones."""
    added = [each for each in settings.SOURCE_REGISTRIES if each.prefix not in PUBLIC_REGISTRIES]
    urls = [(urlsplit(f"//{each.prefix}"), 80 if each.plain_http else 443) for each in added]
    return tuple((url.hostname or "", url.port or default_port) for url, default_port in urls)


def _send_sources(template: Template, guest: Guest) -> None:
    """Upload the build script, the Containerfile, registries.conf, the context and any base image."""
    definition = template.definition
    assert definition.containerfile
    if definition.base_image:
        base_images.send(template, guest)
    context: Iterable[bytes] = [seeds.archive(definition.files)]
    if digest := definition.context or definition.archive:
        context = contexts.read_chunks(template.organization_id, digest)
    sources = {
        SCRIPT.name: [SCRIPT.read_bytes()],
        "Containerfile": [definition.containerfile.encode()],
        "registries.conf": [_registries_conf().encode()],
        "context.tar": context,
    }
    template.check_lease()
    for name, content in sources.items():
        step_pods.put_file(guest, Location("WORKSPACE", name), content)


def _registries_conf() -> str:
    """Return buildah's registries.conf: short names mean Docker Hub, and plain HTTP hosts are allowed."""
    hosts = sorted(registries.plain_http_hosts())
    insecure = "".join(
        f'[[registry]]\nprefix = "{host}"\nlocation = "{_address_from_pod(host)}"\ninsecure = true\n'
        for host in hosts
    )
    return f'unqualified-search-registries = ["docker.io"]\n{insecure}'


def _address_from_pod(registry: str) -> str:
    """Return the address at which a builder reaches a registry, which differs for one on loopback."""
    host = registry.partition(":")[0]
    if settings.RUNTIME == "local" and is_loopback(host):
        return registry.replace(host, MACHINE_HOST)
    return registry


async def _download_image(runner: tools.ToolRunner, guest: Guest, archive: Path) -> None:
    """Copy image.tar from the builder pod to `archive`. Raises `StepFailed` if it is too large."""
    async with aclosing(guest.get_file(Location("WORKSPACE", "image.tar"), "", 1)) as parts:
        with archive.open("wb") as file:
            async for part in parts:
                runner.check_can_continue()
                if isinstance(part, bytes):
                    file.write(part)
                elif part.entry.size > layouts.MAX_BYTES:
                    raise StepFailed(layouts.TOO_LARGE)
