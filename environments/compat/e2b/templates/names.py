"""Turns E2B's `name:tag` into template versions."""

import hashlib
import re
from uuid import NAMESPACE_URL, uuid5

from django.db.models import Exists, OuterRef, QuerySet

from environments.catalog import lifecycle as catalog
from environments.catalog.models import Template
from environments.compat.e2b.templates.models import TagAssignment, TemplateBuild
from kimo.core.errors import Invalid

DEFAULT_TAG = "default"
KIMO_NAME = re.compile(r"(?=.{1,40}\Z)[a-z0-9]+(-[a-z0-9]+)*")
BUILT_STATES = (Template.State.READY, Template.State.DEPRECATED)


def to_kimo_name(given: str) -> str:
    """Return the name in lower case. One that Kimo does not allow, such as `a_b`, becomes `a-b-<hash>`."""
    if KIMO_NAME.fullmatch(name := given.strip().lower()):
        return name
    readable = re.sub(r"[^a-z0-9]+", "-", name)[:31].strip("-")
    return f"{readable or 'template'}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def versions_of(organization_id: str, given: str) -> QuerySet[Template]:
    return Template.objects.filter(organization=organization_id, name=to_kimo_name(given))


def resolve(organization_id: str, reference: str, *, allow_building: bool = False) -> Template:
    """Return the version that `name`, `name:tag` or `name:<build id>` means, or else as `catalog.resolve`.

    Raises Invalid if there is none, and InvalidTransition if it has failed or is still building.
    """
    if "@" in reference:
        return catalog.resolve(organization_id, reference, allow_building=allow_building)
    given, _, tag = reference.lower().partition(":")
    name = to_kimo_name(given)
    if name != given.strip() and not versions_of(organization_id, name).exists():
        raise Invalid.field("template", f"{given[:200]!r} is not a template.")
    newest = catalog.resolve(organization_id, name, allow_building=allow_building)
    if newest.name != name or newest.state != Template.State.READY:
        return newest
    if found := _find_tagged(newest, tag or DEFAULT_TAG):
        return found
    raise Invalid.field("template", f"{given[:200]!r} has no tag {tag[:200] or DEFAULT_TAG!r}.")


def current_tags(organization_id: str, name: str) -> QuerySet[TagAssignment]:
    """Return the assignment that each of the name's tags now means, in the order of the tags."""
    built = versions_of(organization_id, name).filter(state__in=BUILT_STATES)
    return TagAssignment.objects.filter(version__in=built).order_by("tag", "-assigned_at").distinct("tag")


def build_id_of(version: Template) -> str:
    """Return the id of the version's newest build, or a stable UUID if the SDK did not build it."""
    build = version.e2b_builds.order_by("created_at").last()
    return build.pk if build else str(uuid5(NAMESPACE_URL, version.pk))


def _find_tagged(ready: Template, tag: str) -> Template | None:
    """Return the version of `ready`'s name that has this tag or build id, or None.

    A version that was posted to Kimo's own API counts as having got the default tag when it was created.
    """
    built = versions_of(ready.organization_id, ready.name).filter(state__in=BUILT_STATES)
    assignment = current_tags(ready.organization_id, ready.name).filter(tag=tag).first()
    if tag == DEFAULT_TAG:
        posted = built.filter(~Exists(TemplateBuild.objects.filter(version=OuterRef("pk"))))
        later = posted.filter(created_at__gt=assignment.assigned_at) if assignment else posted
        if newest := later.filter(is_outdated=False).order_by("created_at").last():
            return newest
    return assignment.version if assignment else built.filter(e2b_builds=tag).first()
