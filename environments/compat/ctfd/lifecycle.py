"""What the plugin asks for, in terms of what can be done to an instance."""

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


def find_challenge(project: Project, number: str, *, hold: bool = False) -> Challenge:
    """Whatever changes it or adds a launch holds it, so that no launch misses a change."""
    rows = Challenge.objects.select_for_update() if hold else Challenge.objects.all()
    if not (challenge := rows.filter(project=project, number=number).first()):
        raise NotFound(
            f"Kimo has no challenge {number}. The plugin's Import page sends it one that CTFd has."
        )
    challenge.project = project
    return challenge


def find_launch(project: Project, number: str, source: str, *, hold: bool = False) -> Launch:
    """Its instance may have ended."""
    rows = Launch.objects.select_for_update(of=["self"]) if hold else Launch.objects.all()
    theirs = rows.filter(challenge__project=project, challenge__number=number, source=source)
    if not (launch := theirs.with_instances().first()):
        raise NotFound(f"{source} has no instance of the challenge {number}.")
    return launch


def create_challenge(project: Project, **settings: Any) -> Challenge:
    challenge = Challenge(project=project, **settings)
    _check(challenge, settings.keys())
    taken = AlreadyExists(
        f"The challenge {challenge} already exists in the project {project}. Give each CTFd its own project."
    )
    with translate_unique_violations({"ctfd_challenge_once": taken}):
        challenge.save()
    return challenge


def update_challenge(project: Project, number: str, *, recreate: bool, actor: str, **settings: Any) -> None:
    with transaction.atomic():
        challenge = find_challenge(project, number, hold=True)
        # The plugin sends every field at each save, which must not undo what was done in the console.
        changed = {name for name, value in settings.items() if getattr(challenge, name) != value}
        for name in changed:
            setattr(challenge, name, settings[name])
        _check(challenge, changed)
        challenge.save(update_fields=changed)
    for launch in challenge.launches.live().with_instances():
        if recreate and "scenario" in changed:
            end(launch, actor=actor)
        elif changed & {"timeout", "until"}:
            instances.retime(
                launch.instance, launch.total_ttl(challenge.timeout), challenge.until, actor=actor
            )


def delete_challenge(project: Project, number: str, *, actor: str) -> None:
    with transaction.atomic():
        challenge = find_challenge(project, number, hold=True)
        launches = list(challenge.launches.live().with_instances())
        challenge.delete()
    for launch in launches:  # Each in its own transaction, or this could deadlock with the clock.
        _end_instance(launch.instance, actor)


@transaction.atomic
def start(project: Project, number: str, source: str, *, actor: str) -> Launch:
    challenge = find_challenge(project, number, hold=True)
    theirs = challenge.launches.filter(source=source)
    if theirs.live().exists():
        raise AlreadyExists(f"An instance of the challenge {number} already exists for {source}.")
    if challenge.until and challenge.until <= timezone.now():
        raise InvalidTransition(f"The challenge {number} ended at {challenge.until:%Y-%m-%d %H:%M:%S} UTC.")
    theirs.delete()
    most = _template_of(challenge).definition.max_ttl
    limits: dict[str, Any] = {
        "ttl_override": min(challenge.timeout or most, most),
        "ends_by": challenge.until,
    }
    # A team has one instance of a template, and another challenge may be using that.
    for team in (source, f"{source} (challenge {number})"):
        instance, _ = instances.launch(project, challenge.scenario, team, actor=actor, **limits)
        launch, is_new = Launch.objects.get_or_create(
            instance=instance, defaults={"challenge": challenge, "source": source}
        )
        if is_new:
            return launch
    raise InvalidTransition(f"The instance {instance} is in use for the challenge {launch.challenge}.")


@transaction.atomic
def renew(project: Project, number: str, source: str, *, actor: str) -> Launch:
    launch = find_launch(project, number, source, hold=True)
    instance, timeout = launch.instance, launch.challenge.timeout
    if not timeout:
        raise InvalidTransition(f"The challenge {number} has no timeout, so there is nothing to renew.")
    if not instance.is_over and instance.ttl >= (most := instance.template.definition.max_ttl):
        raise InvalidTransition(
            f"This instance has all the time that its template's max_ttl allows, {most:g} s."
        )
    launch.renewed_at = timezone.now() if instance.started_at else None
    launch.save(update_fields=["renewed_at"])
    instances.extend(instance, max(launch.total_ttl(timeout), instance.ttl), actor=actor)
    return launch


def end(launch: Launch, *, actor: str) -> None:
    _end_instance(launch.instance, actor)
    launch.delete()


def _end_instance(instance: Instance, actor: str) -> None:
    with suppress(InvalidTransition):  # It has ended by itself, and CTFd's cache has not heard yet.
        instances.delete(instance, actor=actor)


def _template_of(challenge: Challenge) -> Template:
    try:
        return catalog.resolve(challenge.project.organization_id, challenge.scenario, even_building=True)
    except Invalid as refusal:
        problem = refusal.message.removeprefix("template: ")
        raise Invalid.field("scenario", f"{problem} A scenario is the name of a template in Kimo.") from None


def _check(challenge: Challenge, changed: Collection[str]) -> None:
    if 0 < challenge.max < challenge.min:
        raise Invalid.field("min", "It cannot be more than max.")
    if {"scenario", "timeout", "min"}.isdisjoint(changed):
        return  # Its template may have been deprecated since.
    template = _template_of(challenge)
    definition = template.definition
    if challenge.timeout and challenge.timeout > definition.max_ttl:
        raise Invalid.field("timeout", f"It is longer than the template's max_ttl, {definition.max_ttl:g} s.")
    if challenge.min > (definition.pool_size if definition.pool_for == "instances" else 0):
        raise Invalid.field(
            "min",
            f"Spares belong to the template. Leave this at 0, or first give {template.name} "
            f'"pool_size": {challenge.min} and "pool_for": "instances".',
        )
