"""What can be done to templates."""

from typing import Any

import msgspec
from django.db import transaction
from django.db.models import Q, QuerySet

from environments.catalog import contexts, plans
from environments.catalog.definition import Definition
from environments.catalog.models import Template
from kimo.core import crypto
from kimo.core.errors import Invalid, InvalidTransition, QuotaExceeded
from kimo.core.scheduling.deadlines import due_soon
from kimo.core.storage import disk
from projects.models import Organization

State = Template.State
SHORTEST_DIGEST = 12
MAX_BUILDING = 10
BASE = "base"


@transaction.atomic
def register(
    organization: Organization,
    name: str,
    *,
    actor: str,
    by_staff: bool = False,
    registry_auth: dict | None = None,
    **fields: Any,
) -> tuple[Template, bool]:
    """Returns the name's newest version, and whether this call made it."""
    definition = msgspec.convert(fields, Definition)
    _take_turn(organization.pk)
    versions = organization.templates.filter(name=name)
    contenders = versions.filter(state__in=(State.BUILDING, State.READY), is_outdated=False)
    newest = contenders.order_by("created_at").last()
    sealed = crypto.seal(registry_auth, organization.pk) if registry_auth else ""
    if sealed:
        # A password is rotated without a new version, and also for what runs an older one.
        versions.filter(stored_definition__image=definition.image).update(sealed_registry_auth=sealed)
    if newest and newest.definition_digest == definition.digest():
        return newest, False
    draft = Template(organization=organization, name=name, by_staff=by_staff, sealed_registry_auth=sealed)
    return _add_version(draft, definition, "Created", actor), True


def add_base(organization_id: str) -> None:
    """The default image, with a way out to the internet. A `base` of the organization's own is left alone."""
    versions = Template.objects.filter(organization=organization_id, name=BASE)
    if not versions.exists():
        with transaction.atomic():
            _take_turn(organization_id)
            if not versions.exists():
                draft = Template(organization_id=organization_id, name=BASE)
                _add_version(draft, Definition(egress=True), "Every organization has it", "kimo")


@transaction.atomic
def rebuild(template: Template, *, actor: str, by_staff: bool) -> Template:
    """A new version of the same definition, for a tag that has moved or advisories that have come."""
    _take_turn(template.organization_id)
    kept = {name: getattr(template, name) for name in ("organization_id", "name", "sealed_registry_auth")}
    draft = Template(**kept, by_staff=by_staff and template.by_staff)
    return _add_version(draft, template.definition, f"Rebuilt from {template.pk}", actor)


@transaction.atomic
def finish(template: Template, *, actor: str) -> None:
    """It replaces the ready version, unless a later one has overtaken it."""
    _take_turn(template.organization_id)
    template.lock_or_raise()
    template.refresh_from_db(fields=["is_outdated"])
    versions = Template.objects.filter(organization=template.organization_id, name=template.name)
    if not template.is_outdated:
        versions.filter(state=State.BUILDING, created_at__lt=template.created_at).update(is_outdated=True)
        for previous in versions.filter(state=State.READY).select_for_update(no_key=True):
            previous.transition_to(Template.deprecate, reason=f"Replaced by {template}", actor=actor)
    template.transition_to(Template.finish, reason=plans.outcome(template.steps), actor=actor)
    if template.is_outdated:
        template.transition_to(Template.deprecate, reason="A later version was ready before it", actor=actor)


def cancel(template: Template, *, actor: str) -> None:
    def attempt() -> bool:
        if template.state != State.BUILDING:
            raise InvalidTransition(f"There is no build to cancel: {template} is {template.state}.")
        return template.transition_to(
            Template.fail, reason="Cancelled on request", actor=actor, cause="Cancelled"
        )

    template.retry_on_conflict(attempt)


def _take_turn(organization_id: str) -> None:
    """Versions of a name replace each other, so two that arrive together take turns."""
    Organization.objects.select_for_update(no_key=True).get(pk=organization_id)


def _add_version(template: Template, definition: Definition, reason: str, actor: str) -> Template:
    template.stored_definition = definition.stored()
    template.digest = template.definition_digest = definition.digest()
    template.stored_steps = msgspec.to_builtins(plans.make(template))
    for field in ("context", "archive"):
        if digest := getattr(definition, field):
            contexts.keep(template.organization_id, digest, field)
    has_work = template.next_step is not None
    building = Template.objects.filter(organization=template.organization_id, state=State.BUILDING)
    if has_work and building.count() >= MAX_BUILDING:
        raise QuotaExceeded(
            f"An organization can build {MAX_BUILDING} templates at once. Wait, or cancel one."
        )
    if has_work:
        disk.admit_new_work()
    template.due_at = due_soon() if has_work else None
    template.save_new(reason=reason, actor=actor)
    if not has_work:
        finish(template, actor=actor)
    return template


def deprecate(template: Template, *, actor: str) -> None:
    template.retry_on_conflict(
        lambda: template.transition_to(Template.deprecate, reason="Deprecated on request", actor=actor)
    )


def resolve(organization_id: str, reference: str, *, even_building: bool = False) -> Template:
    """From `name`, `name@<digest>` or an id, to a version that can run."""
    name, pinned, digest = _parse(reference)
    if name == BASE:
        add_base(organization_id)
    ours = Template.objects.filter(organization=organization_id).order_by("-created_at")
    versions = ours.filter(name=name)
    if pinned:
        digest = digest.removeprefix("sha256:")
        if len(digest) < SHORTEST_DIGEST:
            raise Invalid.field("template", f"Give at least {SHORTEST_DIGEST} digits of the digest.")
        found = _pinned(versions, f"sha256:{digest}")
    else:
        found = (
            versions.filter(state=State.READY).first()
            or versions.filter(state=State.BUILDING, is_outdated=False).first()
            or ours.filter(pk=name).first()
        )
    if found is None and not pinned and (last := versions.first()) and last.state == State.FAILED:
        found = last
    if found is None:
        problem = "has no such version" if pinned else "is deprecated: pin a version as name@<digest>"
        raise Invalid.field("template", f"{name!r} {problem if versions.exists() else 'is not a template'}.")
    if found.state == State.FAILED or (found.state == State.BUILDING and not even_building):
        raise InvalidTransition(f"The template {found} is {found.state} ({found.reason}).")
    return found


def name_of(organization_id: str, reference: str) -> str:
    """For any version, even if none can run any more."""
    name = _parse(reference)[0]
    matches = Template.objects.filter(Q(name=name) | Q(pk=name), organization=organization_id)
    if found := matches.values_list("name", flat=True).first():
        return found
    raise Invalid.field("template", f"{name!r} is not a template.")


def _pinned(versions: QuerySet[Template], digest: str) -> Template | None:
    """The digest that it had while it was building names it too, and stays with it through a rebuild."""
    by_digest = versions.filter(digest__startswith=digest)
    by_definition = versions.filter(definition_digest__startswith=digest)
    usable = Q(state__in=(State.READY, State.DEPRECATED))
    choices = (by_digest.filter(usable), by_definition.filter(usable).reverse(), by_digest | by_definition)
    return next(filter(None, (each.first() for each in choices)), None)


def _parse(reference: str) -> list[str]:
    return [part.strip() for part in reference.lower().partition("@")]
