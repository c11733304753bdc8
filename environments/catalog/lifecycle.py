"""Creates, finishes, cancels and deprecates template versions, and resolves references to them."""

import asyncio
import hashlib
import re
from collections.abc import AsyncIterable
from pathlib import Path
from typing import Any

import msgspec
from django.conf import settings
from django.db import transaction
from django.db.models import Q, QuerySet, TextField
from django.db.models.fields.json import KT
from django.db.models.functions import Coalesce

from environments.catalog import contexts, grants, plans
from environments.catalog.definition import Definition
from environments.catalog.models import Context, Template
from environments.runtime import egress
from kimo.core import crypto
from kimo.core.db.connections import in_thread
from kimo.core.db.ids import new_id
from kimo.core.errors import Invalid, InvalidTransition, QuotaExceeded, TooLarge
from kimo.core.scheduling.deadlines import due_soon
from kimo.core.storage import disk, spool
from projects import quotas
from projects.models import Organization, lock_organization

TAG_AND_DIGEST = re.compile(r"(:[^/@]*)?(@.*)?$")
State = Template.State
MIN_DIGEST_DIGITS = 12
MAX_BUILDING = 10
BASE = "base"
CODE_INTERPRETER = "code-interpreter-v1"
# A template of the default image that has this on its PYTHONPATH gets KIMO_INTERPRETER_PACKAGES.
SHARED_PACKAGES = "/kimo/guest/packages-v1/current/kimo-site"


@transaction.atomic
def register(
    organization: Organization,
    name: str,
    *,
    actor: str,
    by_staff: bool = False,
    registry_auth: dict | None = None,
    keeps_registry_auth: bool = False,
    **fields: Any,
) -> tuple[Template, bool]:
    """Return the name's version for the definition in `fields`, and whether this call created it.

    The newest ready or building version is reused if its definition is the same. With `keeps_registry_auth`,
    a new version that is given no registry login gets the one that the name last had for its repository.
    """
    definition = msgspec.convert(fields, Definition)
    lock_organization(organization.pk).raise_if_being_deleted()
    versions = organization.templates.filter(name=name)
    candidates = versions.filter(state__in=(State.BUILDING, State.READY), is_outdated=False)
    newest = candidates.order_by("created_at").last()
    sealed = crypto.seal(registry_auth, organization.pk) if registry_auth else ""
    if sealed:
        # Rotating a password makes no new version, and also applies to older versions with this image.
        _with_login_image(versions).filter(login_image=definition.login_image).update(
            sealed_registry_auth=sealed
        )
    elif keeps_registry_auth:
        sealed = _find_registry_auth(versions, definition.login_image)
    # Staff open the private ranges of a version that is not theirs by creating it again.
    opens_ranges = by_staff and newest and not newest.by_staff and egress.find_private(definition.egress)
    if newest and newest.definition_digest == definition.digest() and not opens_ranges:
        return newest, False
    draft = Template(organization=organization, name=name, by_staff=by_staff, sealed_registry_auth=sealed)
    return _add_version(draft, definition, "Created", actor), True


def _with_login_image(versions: QuerySet[Template]) -> QuerySet[Any]:
    """Return the versions, each annotated with its definition's `login_image`."""
    names = KT("stored_definition__image"), KT("stored_definition__base_image")
    return versions.annotate(login_image=Coalesce(*names, output_field=TextField()))


def _find_registry_auth(versions: QuerySet[Template], image: str | None) -> str:
    """Return the sealed login of the newest of these versions that has one for the image's repository, or "".

    A login is never shown, so it must not follow a new image to a registry that someone else has chosen.
    """
    with_login = _with_login_image(versions).exclude(sealed_registry_auth="").order_by("-created_at")
    for stored_image, sealed in with_login.values_list("login_image", "sealed_registry_auth"):
        if image and TAG_AND_DIGEST.sub("", stored_image or "") == TAG_AND_DIGEST.sub("", image):
            return sealed
    return ""


def ensure_base(organization_id: str) -> None:
    """Create the organization's `base` template (the default image, with egress), unless it has one."""
    _ensure_built_in(organization_id, BASE, Definition(egress=True))


def ensure_code_interpreter(organization_id: str) -> None:
    """Create the organization's template for running code, unless it has one.

    It is `base` with the shared packages, on the second tier, since data frames soon outgrow the first.
    """
    definition = Definition(
        egress=True, tier=min(2, len(settings.TIERS)), env={"PYTHONPATH": SHARED_PACKAGES}
    )
    _ensure_built_in(organization_id, CODE_INTERPRETER, definition)


def _ensure_built_in(organization_id: str, name: str, definition: Definition) -> None:
    """Create the first version of one of Kimo's own templates, unless the organization has any version."""
    versions = Template.objects.filter(organization=organization_id, name=name)
    if not versions.exists():
        with transaction.atomic():
            lock_organization(organization_id)
            if not versions.exists():
                draft = Template(organization_id=organization_id, name=name)
                _add_version(draft, definition, "Every organization has it", "kimo")


@transaction.atomic
def rebuild(template: Template, *, actor: str, by_staff: bool) -> Template:
    """Create and return a new version of the same definition, to pick up moved tags and new advisories."""
    lock_organization(template.organization_id).raise_if_being_deleted()
    copied = {name: getattr(template, name) for name in ("organization_id", "name", "sealed_registry_auth")}
    draft = Template(**copied, by_staff=by_staff and template.by_staff)
    return _add_version(draft, template.definition, f"Rebuilt from {template.pk}", actor)


@transaction.atomic
def finish(template: Template, *, actor: str) -> None:
    """Make a built version ready, and deprecate the version that was ready before it.

    If a later version became ready first, this one is deprecated instead. Raises LeaseLost unless the
    caller still holds the template's lease.
    """
    lock_organization(template.organization_id)
    template.lock_or_raise()
    template.refresh_from_db(fields=["is_outdated"])
    versions = Template.objects.filter(organization=template.organization_id, name=template.name)
    if not template.is_outdated:
        versions.filter(state=State.BUILDING, created_at__lt=template.created_at).update(is_outdated=True)
        for previous in versions.filter(state=State.READY).select_for_update(no_key=True):
            previous.transition_to(Template.deprecate, reason=f"Replaced by {template}", actor=actor)
    template.transition_to(Template.finish, reason=plans.summarize(template.steps), actor=actor)
    if template.is_outdated:
        template.transition_to(Template.deprecate, reason="A later version was ready before it", actor=actor)


def cancel(template: Template, *, actor: str) -> None:
    """Fail a version that is building. Raises InvalidTransition in any other state."""

    def attempt() -> bool:
        if template.state != State.BUILDING:
            raise InvalidTransition(f"There is no build to cancel: {template} is {template.state}.")
        return template.transition_to(
            Template.fail, reason="Cancelled on request", actor=actor, cause="Cancelled"
        )

    template.retry_on_conflict(attempt)


def _add_version(template: Template, definition: Definition, reason: str, actor: str) -> Template:
    """Save a new version with its planned steps, and make it ready at once if none has to run.

    The organization must be locked. Raises QuotaExceeded if there is no room for the build, and Forbidden
    for a private range in `egress` unless the version is staff's.
    """
    if not template.by_staff:
        grants.check_egress(definition.egress)
    template.stored_definition = definition.to_stored()
    template.digest = template.definition_digest = definition.digest()
    template.stored_steps = msgspec.to_builtins(plans.plan_steps(template))
    for field in ("context", "archive"):
        if digest := getattr(definition, field):
            contexts.mark_used(template.organization_id, digest, field)
    has_work = template.next_step is not None
    if has_work:
        building = Template.objects.filter(organization=template.organization_id, state=State.BUILDING)
        if building.count() >= MAX_BUILDING:
            raise QuotaExceeded(
                f"An organization can build {MAX_BUILDING} templates at once. Wait, or cancel one."
            )
        disk.admit_new_work()
    template.due_at = due_soon() if has_work else None
    template.save_new(reason=reason, actor=actor)
    if has_work:
        quotas.enforce(template.organization_id, None)
    else:
        finish(template, actor=actor)
    return template


def deprecate(template: Template, *, actor: str) -> None:
    template.transition_with_retry(Template.deprecate, reason="Deprecated on request", actor=actor)


async def add_context(organization_id: str, content: AsyncIterable[bytes]) -> Context:
    """Spool an uploaded archive to disk, store it, and return its Context. Raises TooLarge or Invalid."""
    digest = hashlib.sha256()
    with spool.translate_os_errors(), spool.temporary_folder(new_id("ctx")) as folder:
        with (archive := folder / "archive").open("wb") as file:
            async for chunk in content:
                if file.tell() + len(chunk) > contexts.MAX_BYTES:
                    raise TooLarge(contexts.TOO_LARGE)
                spool.check_room()
                digest.update(chunk)
                await asyncio.to_thread(file.write, chunk)
        return await in_thread(
            contexts.executor, contexts.store, organization_id, f"sha256:{digest.hexdigest()}", archive
        )


def register_with_archives(
    organization: Organization, archives: dict[str, Path], **arguments: Any
) -> tuple[Template, bool]:
    """Store the archives, which are given by digest, as contexts, and then do as `register` does."""
    for digest, archive in archives.items():
        contexts.store(organization.pk, digest, archive)
    return register(organization, **arguments)


def resolve(organization_id: str, reference: str, *, allow_building: bool = False) -> Template:
    """Return the version that `reference` means: a `name`, a `name@<digest>` or an id.

    Raises Invalid if there is none, and InvalidTransition if it has failed or, unless `allow_building`,
    is still building. Kimo's own templates are created on first use.
    """
    name, pinned, digest = _split_reference(reference)
    if name == BASE:
        ensure_base(organization_id)
    elif name == CODE_INTERPRETER:
        ensure_code_interpreter(organization_id)
    newest_first = Template.objects.filter(organization=organization_id).order_by("-created_at")
    versions = newest_first.filter(name=name)
    if pinned:
        digest = digest.removeprefix("sha256:")
        if len(digest) < MIN_DIGEST_DIGITS:
            raise Invalid.field("template", f"Give at least {MIN_DIGEST_DIGITS} digits of the digest.")
        found = _find_by_digest(versions, f"sha256:{digest}")
    else:
        found = (
            versions.filter(state=State.READY).first()
            or versions.filter(state=State.BUILDING, is_outdated=False).first()
            or newest_first.filter(pk=name).first()
        )
    if found is None and not pinned and (last := versions.first()) and last.state == State.FAILED:
        found = last
    if found is None:
        problem = "has no such version" if pinned else "is deprecated: pin a version as name@<digest>"
        raise Invalid.field("template", f"{name!r} {problem if versions.exists() else 'is not a template'}.")
    if found.state == State.FAILED or (found.state == State.BUILDING and not allow_building):
        raise InvalidTransition(f"The template {found} is {found.state} ({found.reason}).")
    return found


def resolve_name(organization_id: str, reference: str) -> str:
    """Return the template name that a reference means, even if no version can run. Raises Invalid if none."""
    name = _split_reference(reference)[0]
    matches = Template.objects.filter(Q(name=name) | Q(pk=name), organization=organization_id)
    if found := matches.values_list("name", flat=True).first():
        return found
    raise Invalid.field("template", f"{name!r} is not a template.")


def _find_by_digest(versions: QuerySet[Template], digest: str) -> Template | None:
    """Return the version whose digest starts with `digest`, preferring a usable one, or None.

    `versions` must be newest first. The digest that a version had while building matches too, and keeps
    meaning the oldest usable version of that definition after a rebuild.
    """
    by_digest = versions.filter(digest__startswith=digest)
    by_definition = versions.filter(definition_digest__startswith=digest)
    usable = Q(state__in=(State.READY, State.DEPRECATED))
    choices = (by_digest.filter(usable), by_definition.filter(usable).reverse(), by_digest | by_definition)
    return next(filter(None, (choice.first() for choice in choices)), None)


def _split_reference(reference: str) -> list[str]:
    """Split `name@digest` into the name, the "@" and the digest, in lower case. Absent parts are empty."""
    return [part.strip() for part in reference.lower().partition("@")]
