"""Where images are: Kimo's own registry, and those that the operator lets it read."""

import re

from django.conf import settings

from environments.catalog.models import Template
from environments.runtime.spec import RegistryLogin, registry_of
from kimo.core import crypto
from kimo.core.errors import Invalid

PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
NAME = re.compile(
    rf"(?P<path>{PART}(?:/{PART})*)(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>sha256:[0-9a-f]{{64}}))?",
    re.ASCII,
)


def parse(image: str) -> tuple[str, str] | None:
    """Its repository in full, and `:tag` or `@digest`. None if it is no name for an image."""
    host = registry_of(image)
    if not (name := NAME.fullmatch(image.removeprefix(f"{host}/"))):
        return None
    host = "docker.io" if host == "index.docker.io" else host.lower()
    path = f"library/{name['path']}" if host == "docker.io" and "/" not in name["path"] else name["path"]
    return f"{host}/{path}", f"@{name['digest']}" if name["digest"] else f":{name['tag'] or 'latest'}"


def is_readable(image: str) -> bool:
    """A tenant chooses the name, so Kimo connects only where the operator has said that it may."""
    name = parse(image)
    return bool(name and any(name[0].startswith(f"{each.prefix}/") for each in settings.SOURCE_REGISTRIES))


def plain_http_hosts() -> set[str]:
    known = filter(None, [settings.REGISTRY, *settings.SOURCE_REGISTRIES])
    return {each.prefix.partition("/")[0] for each in known if each.plain_http}


def is_plain_http(image: str) -> bool:
    return registry_of(image) in plain_http_hosts()


def repository_of(template: Template) -> str:
    """For what Kimo builds and signs."""
    assert settings.REGISTRY
    return f"{settings.REGISTRY.prefix}/{template.organization_id}/{template.name}"


def refuse_if_anothers(template: Template, image: str) -> None:
    """A node that has an image would run it for anyone who can name it."""
    if settings.REGISTRY and (name := parse(image)):
        theirs = rf"{re.escape(settings.REGISTRY.prefix)}/(?!{template.organization_id}/)org-[a-z0-9]{{20}}/"
        if re.match(theirs, name[0]):
            raise Invalid.field("image", "It belongs to another organization.")


def tenants_login(template: Template) -> RegistryLogin | None:
    sealed = template.sealed_registry_auth
    return RegistryLogin(**crypto.unseal(sealed, template.organization_id)) if sealed else None


def pull_login(template: Template) -> RegistryLogin | None:
    """Kimo's own is only for the image that it built, which no service's image can then borrow."""
    if not (template.definition.containerfile and settings.REGISTRY):
        return tenants_login(template)
    account = settings.REGISTRY_PULL_LOGIN or settings.REGISTRY.login
    return RegistryLogin(*account, repository=repository_of(template)) if account else None
