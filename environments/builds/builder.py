"""Builds a Containerfile in a pod that has no credential and no shared volume, and pushes what comes out."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from pathlib import Path
from urllib.parse import urlsplit

from django.conf import settings

from environments.builds import skopeo, tools, workshop
from environments.builds.outcomes import Done, Failed, with_images
from environments.catalog import contexts, registries
from environments.catalog.models import BUILT, Image, Template
from environments.catalog.pods import IDLE
from environments.guest import bundle
from environments.guest.client import Guest, Location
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
from kimo.core.storage import objects

SCRIPT = Path(__file__).with_name("build.sh")


def build(template: Template) -> Done:
    if not settings.REGISTRY and settings.RUNTIME != "local":
        raise Failed("KIMO_REGISTRY is no longer set")
    argv = ["sh", SCRIPT.name, "unconfined" if template.by_staff else "confined"]
    guest = workshop.run(template, spec(template), argv, lambda guest: _send_sources(template, guest))
    with tools.bench(template) as bench:
        asyncio.run(_fetch(bench, guest, archive := bench.folder / "image.tar"))
        layouts.unpack(archive, bench.folder / "image")
        layouts.check(bench.folder / "image", bench.check_lease)
        pinned = (
            skopeo.push(bench, "image") if settings.REGISTRY else _store(template, bench.folder / "image")
        )
    return Done(
        f"{'Pushed' if settings.REGISTRY else 'Stored'} as {pinned}",
        {**with_images([Image(BUILT, pinned)]), "digest": template.definition.digest([pinned])},
    )


def spec(template: Template) -> PodSpec:
    return bundle.equip_alone(
        PodSpec(
            ref=workshop.ref(template, BUILDER),
            image=settings.BUILD_IMAGE,
            command=IDLE,
            limits=Limits(*settings.BUILD_SIZE),
            scratch={},
            user=0,
            capabilities=BUILDER_CAPABILITIES,
            egress=True,
            further_egress=settings.BUILD_NETWORKS,
            further_hosts=_private_registries(),
            restart=False,
            grace_s=1,
        )
    )


def _store(template: Template, layout: Path) -> str:
    """Move a checked image into Kimo's home, for good, and return its name by its digest."""
    (entry,) = layouts.parse(layouts.read_json(layout / "index.json"), layouts.Index).manifests
    layouts.verify_digests(layout)
    place = registries.stored_layout(template)
    place.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(place, ignore_errors=True)
    shutil.move(layout, place)
    os.sync()
    return f"{registries.repository_of(template)}@{entry.digest}"


def _private_registries() -> tuple[tuple[str, int], ...]:
    """Return the host and port of each registry that the operator has added to the public ones."""
    added = [each for each in settings.SOURCE_REGISTRIES if each.prefix not in PUBLIC_REGISTRIES]
    urls = [(urlsplit(f"//{each.prefix}"), 80 if each.plain_http else 443) for each in added]
    return tuple((url.hostname or "", url.port or usual) for url, usual in urls)


def _send_sources(template: Template, guest: Guest) -> None:
    definition = template.definition
    assert definition.containerfile
    context: Iterable[bytes] = [seeds.archive(definition.files)]
    if digest := definition.context or definition.archive:
        context = objects.pieces(contexts.find(template.organization_id, digest).earliest("pk").key)
    sources = {
        SCRIPT.name: [SCRIPT.read_bytes()],
        "Containerfile": [definition.containerfile.encode()],
        "registries.conf": [_registries_conf().encode()],
        "context.tar": context,
    }
    template.check_lease()
    for name, content in sources.items():
        asyncio.run(guest.put_file(Location("WORKSPACE", name), _streamed(content), None))


def _registries_conf() -> str:
    """A short name means Docker Hub, as it does for Docker and Kubernetes."""
    hosts = sorted(registries.plain_http_hosts())
    plain = "".join(
        f'[[registry]]\nprefix = "{host}"\nlocation = "{_from_pod(host)}"\ninsecure = true\n'
        for host in hosts
    )
    return f'unqualified-search-registries = ["docker.io"]\n{plain}'


def _from_pod(registry: str) -> str:
    """Return the address at which a builder reaches a registry, which differs for one on loopback."""
    host = registry.partition(":")[0]
    return (
        registry.replace(host, MACHINE_HOST)
        if settings.RUNTIME == "local" and is_loopback(host)
        else registry
    )


async def _streamed(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        yield piece


async def _fetch(bench: tools.Bench, guest: Guest, archive: Path) -> None:
    async with aclosing(guest.get_file(Location("WORKSPACE", "image.tar"), "", 1)) as parts:
        with archive.open("wb") as file:
            async for part in parts:
                bench.check_lease()
                if isinstance(part, bytes):
                    file.write(part)
                elif part.entry.size > layouts.MAX_BYTES:
                    raise Failed(layouts.TOO_LARGE)
