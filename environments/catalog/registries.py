"""Where images are: Kimo's own registry, and those that the operator lets it read."""

import re
from contextlib import suppress
from pathlib import Path

from django.conf import settings

from environments.catalog.models import BUILT, Template
from environments.runtime import layouts
from environments.runtime.spec import ImageSource, RegistryLogin, registry_of
from kimo.core import crypto
from kimo.core.errors import Invalid

# In the place of a registry, in the name of an image that Kimo keeps itself. No such host can exist.
OWN_STORE = "kimo.invalid"


def parse(image: str) -> tuple[str, str] | None:
    """Its repository in full, and `:tag` or `@digest`. None if it is no name for an image."""
    with suppress(layouts.InvalidImage):
        return layouts.split_name(image)
    return None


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
    prefix = settings.REGISTRY.prefix if settings.REGISTRY else OWN_STORE
    return f"{prefix}/{template.organization_id}/{template.name}"


def stored_layout(template: Template) -> Path:
    """Return the folder of the version's image, if that is built on the local runtime with no registry."""
    return settings.HOME.path / "store/images/v1" / template.pk


def sources(template: Template) -> dict[str, ImageSource]:
    """Return where the local runtime gets each image that the version may run, by the name that pods use."""
    definition, found = template.definition, {}
    for given in filter(is_readable, definition.given_images):
        has_login = definition.image and registry_of(given) == registry_of(definition.image)
        name = pinned.pinned if (pinned := template.images.get(given)) else given
        found[name] = ImageSource(is_plain_http(given), tenants_login(template) if has_login else None)
    if built := template.images.get(BUILT):
        found[built.pinned] = (
            ImageSource(layout=str(stored_layout(template)))
            if registry_of(built.pinned) == OWN_STORE
            else ImageSource(is_plain_http(built.pinned), pull_login(template))
        )
    return {settings.DEFAULT_IMAGE: ImageSource(is_plain_http(settings.DEFAULT_IMAGE)), **found}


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
