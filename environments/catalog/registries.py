"""Image names, locations and logins, for Kimo's own registry and those that the operator lets it read."""

import re
from contextlib import suppress
from pathlib import Path

from django.conf import settings

from environments.catalog.models import BUILT_IMAGE, Template
from environments.runtime import layouts
from environments.runtime.spec import ImageSource, RegistryLogin, registry_of
from kimo.core import crypto
from kimo.core.errors import Invalid

# The registry in the name of an image that Kimo keeps on its own disk. No such host can exist.
LOCAL_STORE_HOST = "kimo.invalid"


def parse_image_name(image: str) -> tuple[str, str] | None:
    """Return an image's full repository and its `:tag` or `@digest`, or None if the name is not valid."""
    with suppress(layouts.InvalidImage):
        return layouts.split_name(image)
    return None


def is_allowed_source(image: str) -> bool:
    """Return whether the image is in KIMO_SOURCE_REGISTRIES. A tenant cannot make Kimo connect elsewhere."""
    name = parse_image_name(image)
    return bool(name and any(name[0].startswith(f"{each.prefix}/") for each in settings.SOURCE_REGISTRIES))


def plain_http_hosts() -> set[str]:
    """Return the hosts of the configured registries that are reached without TLS."""
    configured = filter(None, [settings.REGISTRY, *settings.SOURCE_REGISTRIES])
    return {registry.prefix.partition("/")[0] for registry in configured if registry.plain_http}


def is_plain_http(image: str) -> bool:
    return registry_of(image) in plain_http_hosts()


def repository_of(template: Template) -> str:
    """Return the repository for the images and the signatures that Kimo makes for the template."""
    prefix = settings.REGISTRY.prefix if settings.REGISTRY else LOCAL_STORE_HOST
    return f"{prefix}/{template.organization_id}/{template.name}"


def layout_path(template: Template) -> Path:
    """Return the folder for the version's image, when that is built on the local runtime with no registry."""
    return settings.HOME.path / "store/images/v1" / template.pk


def image_sources(template: Template) -> dict[str, ImageSource]:
    """Return where the local runtime gets each image that the version may run, by the name that pods use."""
    definition = template.definition
    sources = {settings.DEFAULT_IMAGE: ImageSource(is_plain_http(settings.DEFAULT_IMAGE))}
    for given in filter(is_allowed_source, definition.given_images):
        has_login = definition.image and registry_of(given) == registry_of(definition.image)
        name = resolved.pinned if (resolved := template.images.get(given)) else given
        sources[name] = ImageSource(is_plain_http(given), tenant_login(template) if has_login else None)
    if built := template.images.get(BUILT_IMAGE):
        if registry_of(built.pinned) == LOCAL_STORE_HOST:
            sources[built.pinned] = ImageSource(layout=str(layout_path(template)))
        else:
            sources[built.pinned] = ImageSource(is_plain_http(built.pinned), pull_login(template))
    return sources


def always_pulled(template: Template) -> tuple[str, ...]:
    """Return the images that a node must not start from its cache, where another tenant may have left them.

    That leaves out the default image, one built for the version, and those that Kimo read with no login.
    """
    pinned = {given: image.pinned for given, image in template.images.items()}
    public = set() if template.sealed_registry_auth else pinned.keys()
    names = (pinned.get(given, given) for given in template.definition.given_images if given not in public)
    return tuple(name for name in names if name != settings.DEFAULT_IMAGE)


def check_image_owner(template: Template, image: str) -> None:
    """Raise Invalid if the image is in another organization's part of Kimo's registry.

    A node with a login of its own for that registry would run it for anyone who names it.
    """
    if settings.REGISTRY and (name := parse_image_name(image)):
        foreign = rf"{re.escape(settings.REGISTRY.prefix)}/(?!{template.organization_id}/)org-[a-z0-9]{{20}}/"
        if re.match(foreign, name[0]):
            raise Invalid.field("image", "It belongs to another organization.")


def find_base_owner(template: Template) -> Template | None:
    """Return the organization's version for which Kimo has built this one's `base_image`, or None."""
    if not (image := template.definition.base_image):
        return None
    usable = (Template.State.READY, Template.State.DEPRECATED)
    versions = Template.objects.filter(organization=template.organization_id, state__in=usable)
    return versions.filter(stored_images__contains=[{"given": BUILT_IMAGE, "pinned": image}]).first()


def tenant_login(template: Template) -> RegistryLogin | None:
    """Return the template's decrypted `registry_auth`, or None if it has none."""
    sealed = template.sealed_registry_auth
    return RegistryLogin(**crypto.unseal(sealed, template.organization_id)) if sealed else None


def pull_login(template: Template) -> RegistryLogin | None:
    """Return the login that pulls the main image: Kimo's for an image that it pushed, or else the tenant's.

    Kimo's login is limited to the template's repository, so that no service's image is pulled with it.
    """
    if not template.definition.containerfile:
        return tenant_login(template)
    if not settings.REGISTRY:
        return None
    account = settings.REGISTRY_PULL_LOGIN or settings.REGISTRY.current_login()
    return RegistryLogin(*account, repository=repository_of(template)) if account else None
