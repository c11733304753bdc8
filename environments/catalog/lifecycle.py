"""What can be done to templates."""

from typing import Any

import msgspec
from django.db import transaction
from django.db.models import Q

from environments.catalog.definition import Definition
from environments.catalog.models import Template
from kimo.core import crypto
from kimo.core.errors import Invalid, InvalidTransition
from projects.models import Organization

State = Template.State
SHORTEST_DIGEST = 12


@transaction.atomic
def register(
    organization: Organization, name: str, *, actor: str, registry_auth: dict | None = None, **fields: Any
) -> tuple[Template, bool]:
    """Returns the name's ready version, and whether this call made it."""
    definition = msgspec.convert(fields, Definition)
    # Versions of a name replace each other, so two that arrive together take turns.
    Organization.objects.select_for_update(no_key=True).get(pk=organization.pk)
    current = organization.templates.filter(name=name, state=State.READY).first()
    is_new = current is None or current.digest != definition.digest()
    template = _add_version(organization, name, definition, current, actor) if is_new else current
    assert template
    if registry_auth:
        # A password is rotated without a new version, and also for what runs an older one.
        same_image = {"stored_definition__image": definition.image}
        template.sealed_registry_auth = crypto.seal(registry_auth, organization.pk)
        organization.templates.filter(name=name, **same_image).update(
            sealed_registry_auth=template.sealed_registry_auth
        )
    return template, is_new


def _add_version(
    organization: Organization, name: str, definition: Definition, previous: Template | None, actor: str
) -> Template:
    template = Template(
        organization=organization,
        name=name,
        digest=definition.digest(),
        stored_definition=definition.stored(),
    )
    template.begin(reason="Created", actor=actor)
    if previous:
        previous.move(Template.deprecate, reason=f"Replaced by {template}", actor=actor)
    template.move(Template.finish, reason="Used as given. Skipped: build, scan, signature, boot", actor=actor)
    return template


def deprecate(template: Template, *, actor: str) -> None:
    template.insist(lambda: template.move(Template.deprecate, reason="Deprecated on request", actor=actor))


def resolve(organization_id: str, reference: str, *, even_building: bool = False) -> Template:
    """From `name`, `name@<digest>` or an id, to a version that can run."""
    name, pinned, digest = _parse(reference)
    ours = Template.objects.filter(organization=organization_id).order_by("-created_at")
    versions = ours.filter(name=name)
    if pinned:
        digest = digest.removeprefix("sha256:")
        if len(digest) < SHORTEST_DIGEST:
            raise Invalid.field("template", f"Give at least {SHORTEST_DIGEST} digits of the digest.")
        found = versions.filter(digest__startswith=f"sha256:{digest}").first()
    else:
        found = (
            versions.filter(state=State.READY).first()
            or versions.filter(state=State.BUILDING).first()
            or ours.filter(pk=name).first()
        )
    if found is None:
        problem = "has no such version" if pinned else "is deprecated: pin a version as name@<digest>"
        raise Invalid.field("template", f"{name!r} {problem if versions.exists() else 'is not a template'}.")
    if found.state == State.FAILED or (found.state == State.BUILDING and not even_building):
        raise InvalidTransition(f"The template {found} is {found.state}.")
    return found


def name_of(organization_id: str, reference: str) -> str:
    """For any version, even if none can run any more."""
    name = _parse(reference)[0]
    matches = Template.objects.filter(Q(name=name) | Q(pk=name), organization=organization_id)
    if found := matches.values_list("name", flat=True).first():
        return found
    raise Invalid.field("template", f"{name!r} is not a template.")


def _parse(reference: str) -> list[str]:
    return [part.strip() for part in reference.lower().partition("@")]
