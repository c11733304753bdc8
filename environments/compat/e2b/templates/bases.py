"""Finds what a build starts from, and whether it makes an image or runs as a `setup`."""

import shlex
from typing import Any, NamedTuple

import msgspec
from django.conf import settings

from environments.catalog import plans, registries
from environments.catalog.models import Template
from environments.compat.e2b.templates import names
from environments.compat.e2b.templates.models import TemplateBuild
from environments.compat.e2b.templates.recipes import Recipe
from environments.runtime.spec import BUILTIN_IMAGE, RegistryLogin
from kimo.core.errors import Forbidden, Invalid, InvalidTransition

E2B_BASE_IMAGE = "docker.io/e2bdev/base"
# The fields of a parent's definition that a build from it does not take over.
NOT_INHERITED = (
    *("format", "image", "containerfile", "context", "base_image", "files", "archive", "setup", "setup_from"),
    *("pool_size", "pool_for"),
)


class BuildBase(NamedTuple):
    recipe: Recipe
    fields: dict[str, Any]
    """The fields that the new definition begins with."""
    image: str = ""
    """The image to build on. Without one, the steps run as a `setup` on the default image."""
    login: RegistryLogin | None = None
    is_built: bool = False
    """Whether Kimo has built the image."""
    why_no_image: str = ""


def from_image(image: str, login: RegistryLogin | None, *, by_staff: bool) -> BuildBase:
    """Return the base for an image. E2B's own base image means Kimo's default one. Raises Invalid."""
    if not (name := registries.parse_image_name(image)):
        raise Invalid(f"{image[:200]!r} is not a valid image name.")
    base = BuildBase(Recipe(), {"egress": True}, image, login)
    return _on_default_image(base, by_staff=by_staff) if name[0] == E2B_BASE_IMAGE else base


def from_template(organization_id: str, reference: str, *, by_staff: bool) -> BuildBase:
    """Return the base for one of the organization's templates. Raises Invalid or InvalidTransition."""
    parent = names.resolve(organization_id, reference, allow_building=True)
    definition, recipe = parent.definition, _find_recipe(parent)
    fields = {name: value for name, value in parent.stored_definition.items() if name not in NOT_INHERITED}
    # An image that the SDK has built holds all of its workspace, except what came from a parent's.
    if recipe and definition.containerfile:
        fields |= {"setup_from": definition.setup_from} if definition.setup_from else {}
    elif definition.files or definition.archive or definition.setup:
        fields["setup_from"] = parent.pk
    own = Recipe(chosen_workdir=definition.workdir or "", start_command=shlex.join(definition.command))
    base = BuildBase(recipe or own, fields)
    if not definition.has_image:
        return _on_default_image(base, by_staff=by_staff)
    if parent.state == Template.State.BUILDING:
        raise InvalidTransition(f"The template {parent} is still building.")
    image = parent.main_image.pinned if parent.main_image else definition.image
    login = registries.tenant_login(parent) if definition.image else None
    return base._replace(image=image or "", login=login, is_built=bool(definition.containerfile))


def _find_recipe(version: Template) -> Recipe | None:
    """Return the recipe of the SDK's build of this version's definition, or None if there was none."""
    builds = TemplateBuild.objects.filter(organization=version.organization_id, name=version.name)
    build = builds.filter(version__definition_digest=version.definition_digest).order_by("created_at").last()
    return msgspec.convert(build.stored_recipe, Recipe) if build else None


def _on_default_image(base: BuildBase, *, by_staff: bool) -> BuildBase:
    """Return the base with the default image if Kimo can build on that, or else with the reason why not."""
    why_not = ""
    if settings.DEFAULT_IMAGE == BUILTIN_IMAGE:
        why_not = "It is the built-in image, which is in no registry."
    elif not registries.is_allowed_source(settings.DEFAULT_IMAGE):
        why_not = "It is not in a registry of KIMO_SOURCE_REGISTRIES."
    else:
        try:
            plans.check_buildable(by_staff=by_staff)
        except (Invalid, Forbidden) as error:
            why_not = error.message.removeprefix("containerfile: ")
    return base._replace(image="" if why_not else settings.DEFAULT_IMAGE, login=None, why_no_image=why_not)
