"""The plugin's operations on challenges and launches, carried out through the lifecycle of instances."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from django.db import transaction
from django.utils import timezone

from environments.catalog import lifecycle as catalog
from environments.catalog.models import Template
from environments.compat.ctfd.errors import AlreadyExists
from environments.compat.ctfd.models import Challenge, Launch
from environments.kinds.challenges import lifecycle as instances
from environments.kinds.challenges.models import Instance
from kimo.core.db.connections import translate_unique_violations
from kimo.core.errors import Invalid, InvalidTransition, NotFound
from projects.models import Project


def find_challenge(project: Project, number: str, *, lock: bool = False) -> Challenge:
    """Return the project's challenge, or raise NotFound.

    Whatever changes the challenge or adds a launch passes `lock`, so that no launch misses a change.
    """
    rows = Challenge.objects.select_for_update() if lock else Challenge.objects.all()
    if not (challenge := rows.filter(project=project, number=number).first()):
        raise NotFound(f"Kimo has no challenge {number}. Send it from the plugin's Import page.")
    challenge.project = project
    return challenge


def find_launch(project: Project, number: str, source: str, *, lock: bool = False) -> Launch:
    """Return the source's latest launch of the challenge, even if it has ended, or raise NotFound."""
    rows = Launch.objects.select_for_update(of=["self"]) if lock else Launch.objects.all()
    rows = rows.filter(challenge__project=project, challenge__number=number, source=source)
    if not (launch := rows.with_instances().first()):
        raise NotFound(f"{source} has no instance of the challenge {number}.")
    return launch


def create_challenge(project: Project, **settings: Any) -> Challenge:
    """Save a new challenge. Raises Invalid for bad settings, and AlreadyExists if its number is taken."""
    challenge = Challenge(project=project, **settings)
    _validate(challenge, settings.keys())
    duplicate = AlreadyExists(
        f"The challenge {challenge} already exists in the project {project}. Give each CTFd its own project."
    )
    with translate_unique_violations({"ctfd_challenge_once": duplicate}):
        challenge.save()
    return challenge


def update_challenge(project: Project, number: str, *, recreate: bool, actor: str, **settings: Any) -> None:
    """Save the settings that differ, and apply a new `timeout` or `until` to the live instances.

    With `recreate`, a new scenario ends those instances instead.
    """
    with transaction.atomic():
        challenge = find_challenge(project, number, lock=True)
        # The plugin sends every field at each save, which must not undo what was done in the console.
        changed = {name for name, value in settings.items() if getattr(challenge, name) != value}
        for name in changed:
            setattr(challenge, name, settings[name])
        _validate(challenge, changed)
        challenge.save(update_fields=changed)
    for launch in challenge.launches.live().with_instances():
        if recreate and "scenario" in changed:
            end_launch(launch, actor=actor)
        elif changed & {"timeout", "until"}:
            ttl = launch.total_ttl(challenge.timeout)
            instances.set_lifetime(launch.instance, ttl, challenge.until, actor=actor)


def delete_challenge(project: Project, number: str, *, actor: str) -> None:
    """Delete the challenge with its launches, and then end its live instances."""
    with transaction.atomic():
        challenge = find_challenge(project, number, lock=True)
        launches = list(challenge.launches.live().with_instances())
        challenge.delete()
    for launch in launches:  # In one transaction, this could deadlock with the expiry of instances.
        _end_instance(launch.instance, actor)


@transaction.atomic
def start_launch(project: Project, number: str, source: str, *, actor: str) -> Launch:
    """Start an instance of the challenge for the source, a team or a player, and return its launch.

    Raises AlreadyExists if the source has a live one, and InvalidTransition if the challenge has ended.
    """
    challenge = find_challenge(project, number, lock=True)
    launches = challenge.launches.filter(source=source)
    if launches.live().exists():
        raise AlreadyExists(f"An instance of the challenge {number} already exists for {source}.")
    if challenge.until and challenge.until <= timezone.now():
        raise InvalidTransition(f"The challenge {number} ended at {challenge.until:%Y-%m-%d %H:%M:%S} UTC.")
    launches.delete()
    max_ttl = _resolve_template(challenge).definition.max_ttl
    ttl = min(challenge.timeout or max_ttl, max_ttl)
    # A team can have one instance of a template. If another challenge uses it, a second team name is tried.
    for team in (source, f"{source} (challenge {number})"):
        instance, _ = instances.launch(
            project, challenge.scenario, team, actor=actor, ttl_override=ttl, ends_by=challenge.until
        )
        launch, is_new = Launch.objects.get_or_create(
            instance=instance, defaults={"challenge": challenge, "source": source}
        )
        if is_new:
            return launch
    raise InvalidTransition(f"The instance {instance} is in use for the challenge {launch.challenge}.")


@transaction.atomic
def renew_launch(project: Project, number: str, source: str, *, actor: str) -> Launch:
    """Restart the launch's timeout, within its template's max_ttl. Raises InvalidTransition if it cannot."""
    launch = find_launch(project, number, source, lock=True)
    instance, timeout = launch.instance, launch.challenge.timeout
    if not timeout:
        raise InvalidTransition(f"The challenge {number} has no timeout, so there is nothing to renew.")
    if not instance.is_over and instance.ttl >= (max_ttl := instance.template.definition.max_ttl):
        raise InvalidTransition(f"This instance has reached its template's max_ttl, {max_ttl:g} s.")
    launch.renewed_at = timezone.now() if instance.started_at else None
    launch.save(update_fields=["renewed_at"])
    instances.extend(instance, max(launch.total_ttl(timeout), instance.ttl), actor=actor)
    return launch


def end_launch(launch: Launch, *, actor: str) -> None:
    _end_instance(launch.instance, actor)
    launch.delete()


def _end_instance(instance: Instance, actor: str) -> None:
    with suppress(InvalidTransition):  # It has ended already, and CTFd's cache is out of date.
        instances.delete(instance, actor=actor)


def _resolve_template(challenge: Challenge) -> Template:
    """Return the template that the challenge's scenario names, or raise Invalid for that field."""
    try:
        return catalog.resolve(challenge.project.organization_id, challenge.scenario, allow_building=True)
    except Invalid as error:
        problem = error.message.removeprefix("template: ")
        raise Invalid.field("scenario", f"{problem} A scenario is the name of a template in Kimo.") from None


def _validate(challenge: Challenge, changed: Collection[str]) -> None:
    """Raise Invalid if `min` exceeds `max`, or if the `changed` settings do not fit the template."""
    if 0 < challenge.max < challenge.min:
        raise Invalid.field("min", "It cannot be more than max.")
    if {"scenario", "timeout", "min"}.isdisjoint(changed):
        return  # Its template may have been deprecated since.
    template = _resolve_template(challenge)
    definition = template.definition
    if challenge.timeout and challenge.timeout > definition.max_ttl:
        raise Invalid.field("timeout", f"It is longer than the template's max_ttl, {definition.max_ttl:g} s.")
    if challenge.min > (definition.pool_size if definition.pool_for == "instances" else 0):
        raise Invalid.field(
            "min",
            f"Spares belong to the template. Leave this at 0, or first give {template.name} "
            f'"pool_size": {challenge.min} and "pool_for": "instances".',
        )
