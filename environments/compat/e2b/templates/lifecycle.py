"""Requests and starts builds, assigns and removes tags, and deletes templates."""

from contextlib import suppress
from typing import Any

import msgspec
from django.db import transaction
from django.utils import timezone

from environments.catalog import contexts
from environments.catalog import lifecycle as catalog
from environments.catalog.models import Template
from environments.catalog.serializers import TemplateInput
from environments.compat.e2b.templates import bases, definitions, names, recipes, upload_lifecycle
from environments.compat.e2b.templates.models import CopiedFiles, TagAssignment, TemplateBuild
from environments.runtime.spec import RegistryLogin
from kimo.core.api.errors import to_invalid
from kimo.core.db.ids import new_id
from kimo.core.errors import Forbidden, Invalid, InvalidTransition, QuotaExceeded
from kimo.core.storage import spool
from projects.access import MinRole, Scope
from projects.models import lock_organization

MAX_WAITING_BUILDS = 100
KEPT_UNUSED_CONTEXTS = 8
MAX_TAGS_PER_VERSION = 200
State = Template.State


@transaction.atomic
def request_build(organization_id: str, *, given_name: str, **columns: Any) -> TemplateBuild:
    """Create a build that waits for its steps. Of too many such builds, the oldest are forgotten."""
    lock_organization(organization_id).raise_if_being_deleted()
    waiting = TemplateBuild.objects.filter(organization=organization_id, version=None)
    waiting.filter(pk__in=waiting.order_by("-created_at").values("pk")[MAX_WAITING_BUILDS - 1 :]).delete()
    name = names.to_kimo_name(given_name)
    return TemplateBuild.objects.create(
        organization_id=organization_id, name=name, given_name=given_name, **columns
    )


def start_build(
    build: TemplateBuild,
    *,
    image: str,
    parent: str,
    login: RegistryLogin | None,
    steps: list[recipes.SdkStep],
    start_command: str,
    ready_command: str,
    skips_cache: bool,
    actor: str,
    by_staff: bool,
) -> None:
    """Translate the steps, and register the result as the build's template version.

    Raises Invalid if they cannot be built, and whatever `catalog.register` raises.
    """
    if parent:
        base = bases.from_template(build.organization_id, parent, by_staff=by_staff)
    else:
        base = bases.from_image(image, login, by_staff=by_staff)
    if start_command or ready_command:
        base.recipe.start_command = start_command or base.recipe.start_command
        base.recipe.ready_command = ready_command
    scripts = recipes.translate(base.recipe, steps)
    copied = _find_uploads(build.organization_id, steps)
    # Someone who debugs a build would otherwise soon reach the limit on unused contexts.
    builds = TemplateBuild.objects.filter(organization=build.organization_id)
    contexts.discard_unused(build.organization_id, builds.values("context_digest"), keep=KEPT_UNUSED_CONTEXTS)
    contexts.check_limits(build.organization_id, 0)
    with spool.translate_os_errors(), spool.temporary_folder(new_id("ctx")) as folder:
        digest = definitions.write_context(archive := folder / "context", base, scripts, copied)
        fields = definitions.make_fields(base, scripts, digest) | ({"tier": build.tier} if build.tier else {})
        if not (serializer := TemplateInput(data=fields | {"name": build.name})).is_valid():
            raise to_invalid(serializer.errors)
        builds.filter(pk=build.pk, version=None).update(context_digest=digest)
        contexts.store(build.organization_id, digest, archive)
    _register(build, base.recipe, serializer.validated_data, skips_cache, actor=actor, by_staff=by_staff)


@transaction.atomic
def assign_tags(version: Template, build_id: str, tags: list[str]) -> None:
    """Point the tags at the version, from when it is built. Raises QuotaExceeded if it gets too many."""
    lock_organization(version.organization_id)
    for tag in tags:
        columns = {"build_id": build_id, "assigned_at": timezone.now()}
        TagAssignment.objects.update_or_create(version=version, tag=tag, defaults=columns)
    if version.e2b_tags.count() > MAX_TAGS_PER_VERSION:
        raise QuotaExceeded(f"One build can have {MAX_TAGS_PER_VERSION} tags. Remove some.")


def remove_tags(organization_id: str, name: str, tags: list[str]) -> None:
    """Take the tags from every version of the name. Raises Invalid for the default tag."""
    if names.DEFAULT_TAG in tags:
        raise Invalid.field("tags", "The default tag cannot be removed. Assign it to another build.")
    TagAssignment.objects.filter(version__in=names.versions_of(organization_id, name), tag__in=tags).delete()


@transaction.atomic
def delete_template(scope: Scope, organization_id: str, name: str) -> bool:
    """Cancel the name's builds, deprecate it and remove its tags. Return whether the template existed."""
    lock_organization(organization_id)
    versions = names.versions_of(organization_id, name)
    if not (live := list(versions.filter(state__in=(State.BUILDING, State.READY)))):
        return False
    if not scope.has_role(MinRole.MEMBER, organization_id):
        raise Forbidden("A key that is limited to projects cannot delete a template.")
    if live[0].name in (catalog.BASE, catalog.CODE_INTERPRETER):
        raise Forbidden(f"{live[0].name} is a default template, and cannot be deleted.")
    for version in live:
        with suppress(InvalidTransition):  # Its build has just failed.
            (catalog.cancel if version.is_transitional else catalog.deprecate)(version, actor=scope.actor)
    TagAssignment.objects.filter(version__in=versions).delete()
    return True


def _find_uploads(organization_id: str, steps: list[recipes.SdkStep]) -> list[CopiedFiles]:
    """Return the distinct uploads of the `copy` steps. Raises Invalid if one is missing."""
    found = {}
    for number, step in enumerate(steps, 1):
        if step.type == "COPY" and step.files_hash not in found:
            if not (upload := upload_lifecycle.find(organization_id, step.files_hash)):
                raise Invalid(f"Step {number} (COPY): Its files have not been uploaded, or have expired.")
            found[step.files_hash] = upload
    return list(found.values())


@transaction.atomic
def _register(
    build: TemplateBuild, recipe: recipes.Recipe, fields: dict[str, Any], skips_cache: bool, **by: Any
) -> None:
    """Give the build a version and its tags. The name's newest version serves if its definition is equal."""
    organization = lock_organization(build.organization_id)
    waiting = TemplateBuild.objects.filter(pk=build.pk, version=None)
    if not waiting.exists():
        raise InvalidTransition("This build has been started already, or has expired.")
    version, is_new = catalog.register(organization, **by, **fields)
    if skips_cache and not is_new:
        version = catalog.rebuild(version, **by)
    waiting.update(version=version, stored_recipe=msgspec.to_builtins(recipe))
    assign_tags(version, build.pk, build.tags)
