"""A template's definition, with its stored form and its digest.

Both leave out default values, so a field added later changes no digest. A default can therefore never change.
"""

import hashlib
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Struct

from environments.runtime.spec import USER_ID

FORMAT = 1

POOLED_KINDS: list[str] = []
"""The values of `pool_for`. Each kind of workload that can be pooled adds its own."""


class PortDefinition(Struct, frozen=True):
    name: str
    port: int
    protocol: str = "http"
    activity: str = "app"


class Readiness(Struct, frozen=True):
    path: str | None = None
    port: str | None = None
    period_s: int = 1


class ServiceReadiness(Struct, frozen=True):
    path: str | None = None
    port: int | None = None
    period_s: int = 1


class ServiceDefinition(Struct, frozen=True):
    name: str
    image: str | None = None
    command: tuple[str, ...] = ()
    env: dict[str, str] = {}
    port: int | None = None
    readiness: ServiceReadiness | None = None


class Definition(Struct, frozen=True):
    image: str | None = None
    command: tuple[str, ...] = ()
    files: dict[str, str] = {}
    env: dict[str, str] = {}
    ports: list[PortDefinition] = []
    readiness: Readiness | None = None
    quiet_paths: list[str] = []
    tier: int = 1
    egress: bool | tuple[str, ...] = False
    unhealthy_threshold: int = 3
    pool_size: int = 0
    pool_for: str = "sessions"
    ttl: float = 1800.0
    max_ttl: float = 86400.0
    max_instances: int | None = None
    services: list[ServiceDefinition] = []
    user: int | None = None
    capabilities: tuple[str, ...] = ()
    flag_file: str | None = None
    flag_prefix: str = "flag"
    containerfile: str | None = None
    context: str | None = None
    setup: tuple[str, ...] = ()
    archive: str | None = None
    boot_check: bool = True
    stop_grace_s: int | None = None
    max_busy_s: float = 3600.0
    idle_paths: list[str] = []
    base_image: str | None = None
    setup_from: str | None = None
    workspace_alias: str | None = None
    workdir: str | None = None
    ready_file: str | None = None

    @property
    def has_image(self) -> bool:
        """Return whether the template names or builds its main image, instead of using the default one."""
        return bool(self.image or self.containerfile)

    @property
    def login_image(self) -> str | None:
        """Return the image that `registry_auth` is for."""
        return self.image or self.base_image

    @property
    def has_default_user(self) -> bool:
        """Return whether the main command runs as USER_ID, whatever its image says."""
        return self.user == USER_ID or (self.user is None and not self.has_image)

    @property
    def runs_nothing(self) -> bool:
        """Return whether a session of this template starts no program, and only waits for runs."""
        return not (self.command or self.services or (self.has_image and self.ports))

    @property
    def given_images(self) -> list[str]:
        """Return the distinct image names of the main command and the services, sorted."""
        return sorted({image for image in (self.image, *(each.image for each in self.services)) if image})

    @property
    def tcp_ports(self) -> list[PortDefinition]:
        return [port for port in self.ports if port.protocol == "tcp"]

    @property
    def http_ports(self) -> list[PortDefinition]:
        return [port for port in self.ports if port.protocol == "http"]

    def to_stored(self) -> dict[str, Any]:
        return {"format": FORMAT, **_without_defaults(self)}

    def digest(self, pinned_images: Collection[str] = ()) -> str:
        """Return the SHA-256 digest of the stored definition, together with any pinned images."""
        content = self.to_stored() | ({"pinned_images": sorted(pinned_images)} if pinned_images else {})
        return "sha256:" + hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()


def _without_defaults(value: Any) -> Any:
    """Convert nested Structs to dicts and lists, leaving out fields that are default, `{}` or `[]`."""
    if isinstance(value, tuple | list):
        return [_without_defaults(item) for item in value]
    if not isinstance(value, Struct):
        return value
    return {
        field.name: _without_defaults(getattr(value, field.name))
        for field in msgspec.structs.fields(value)
        if getattr(value, field.name) not in (field.default, {}, [])
    }
