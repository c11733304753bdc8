"""Builds a Containerfile in a pod that has no credential and no shared volume, and pushes what comes out."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from pathlib import Path

from django.conf import settings

from environments.builds import layouts, skopeo, tools, workshop
from environments.builds.outcomes import Done, Failed, with_images
from environments.catalog import contexts, registries
from environments.catalog.models import BUILT, Image, Template
from environments.catalog.pods import IDLE
from environments.guest import kit
from environments.guest.client import Guest, Location
from environments.runtime import seeds
from environments.runtime.spec import BUILDER, BUILDER_CAPABILITIES, Limits, PodSpec
from kimo.core import objects

SCRIPT = Path(__file__).with_name("build.sh")


def build(template: Template) -> Done:
    if not settings.REGISTRY:
        raise Failed("KIMO_REGISTRY is no longer set")
    argv = ["sh", SCRIPT.name, "unconfined" if template.by_staff else "confined"]
    guest = workshop.run(template, spec(template), argv, lambda guest: _send_sources(template, guest))
    with tools.bench(template) as bench:
        asyncio.run(_fetch(bench, guest, archive := bench.folder / "image.tar"))
        layouts.unpack(archive, bench.folder / "image")
        layouts.check(bench.folder / "image", bench.carry_on)
        pinned = skopeo.push(bench, "image")
    return Done(
        f"Pushed as {pinned}",
        {**with_images([Image(BUILT, pinned)]), "digest": template.definition.digest([pinned])},
    )


def spec(template: Template) -> PodSpec:
    return kit.equip_alone(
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
            restart=False,
            grace_s=1,
        )
    )


def _send_sources(template: Template, guest: Guest) -> None:
    definition = template.definition
    assert definition.containerfile
    context: Iterable[bytes] = [seeds.archive(definition.files)]
    if definition.context:
        context = objects.pieces(
            contexts.find(template.organization_id, definition.context).earliest("pk").key
        )
    sources = {
        SCRIPT.name: [SCRIPT.read_bytes()],
        "Containerfile": [definition.containerfile.encode()],
        "registries.conf": [_registries_conf().encode()],
        "context.tar": context,
    }
    template.carry_on()
    for name, content in sources.items():
        asyncio.run(guest.put_file(Location("WORKSPACE", name), _streamed(content), None))


def _registries_conf() -> str:
    """A short name means Docker Hub, as it does for Docker and Kubernetes."""
    hosts = sorted(registries.plain_http_hosts())
    plain = "".join(f'[[registry]]\nlocation = "{host}"\ninsecure = true\n' for host in hosts)
    return f'unqualified-search-registries = ["docker.io"]\n{plain}'


async def _streamed(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        yield piece


async def _fetch(bench: tools.Bench, guest: Guest, archive: Path) -> None:
    async with aclosing(guest.get_file(Location("WORKSPACE", "image.tar"), "", 1)) as parts:
        with archive.open("wb") as file:
            async for part in parts:
                bench.carry_on()
                if isinstance(part, bytes):
                    file.write(part)
                elif part.entry.size > layouts.MAX_BYTES:
                    raise Failed(layouts.TOO_LARGE)
