"""Which steps a new version takes. That follows from its definition, the settings and the tools at hand."""

import shutil

from django.conf import settings

from environments.catalog import registries
from environments.catalog.models import STEPS, Step, Template
from environments.runtime import current
from kimo.core.errors import Forbidden, Invalid

State = Step.State


def make(template: Template) -> list[Step]:
    """Refuses what cannot be done, or is required and would be skipped."""
    definition = template.definition
    for image in definition.given_images:
        registries.refuse_if_anothers(template, image)
    if definition.containerfile:
        _refuse_unless_buildable(template)
    unread = [image for image in definition.given_images if not registries.is_readable(image)]
    why_not = {"build": "" if definition.containerfile else "It has no containerfile"}
    if not definition.given_images:
        why_not["resolve"] = "It names no image"
    elif unread == definition.given_images:
        why_not["resolve"] = _out_of_reach(unread)
    else:
        why_not["resolve"] = _lacking("skopeo")
    no_image = why_not["build"] and why_not["resolve"]
    why_not["sbom"] = no_image or _lacking("syft")
    why_not["scan"] = no_image or _lacking("syft", "osv-scanner", KIMO_ADVISORIES=settings.ADVISORIES)
    why_not["sign"] = no_image or _lacking(
        "cosign", KIMO_SIGNING_KEY=settings.SIGNING_KEY, KIMO_REGISTRY=settings.REGISTRY
    )
    why_not["setup"] = "" if definition.setup else "It has no setup"
    why_not["boot"] = "There is nothing new to try out" if no_image and not definition.setup else ""
    why_not["boot"] = why_not["boot"] if definition.boot_check else "Its boot_check is off"
    why_not["unpack"] = ""
    for name in sorted(settings.REQUIRED_STEPS) if definition.has_image or definition.given_images else ():
        if problem := why_not[name] or _out_of_reach(unread):
            raise Invalid(f"The operator requires the step `{name}`, and it cannot be taken. {problem}.")
    names = [name for name in STEPS if name != "unpack" or definition.archive]
    return [Step(name, State.SKIPPED if why_not[name] else State.PENDING, why_not[name]) for name in names]


def outcome(steps: list[Step]) -> str:
    names = {
        state: ", ".join(step.name for step in steps if step.state == state)
        for state in (State.PASSED, State.SKIPPED)
    }
    said = [f"{state.label}: {listed}" for state, listed in names.items() if listed]
    return ". ".join(said if names[State.PASSED] else ["Used as given", *said])


def _refuse_unless_buildable(template: Template) -> None:
    if settings.RUNTIME == "local" and (found := current.known_isolation()).problem:
        raise Invalid.field("containerfile", f"It cannot be built, because {found.problem}. {found.remedy}.")
    needs_registry = settings.REGISTRY or settings.RUNTIME != "local"
    if needs_registry and (problem := _lacking("skopeo", KIMO_REGISTRY=settings.REGISTRY)):
        raise Invalid.field("containerfile", f"This Kimo cannot build one yet. {problem}.")
    if not (template.by_staff or current.workloads().confines_builders()):
        raise Forbidden(
            "Builds have no user namespace of their own here, so only staff may post a containerfile."
        )


def _lacking(*tools: str, **needed_settings: object) -> str:
    missing = " and ".join(tool for tool in tools if not shutil.which(tool))
    unset = " and ".join(name for name, value in needed_settings.items() if not value)
    return ". ".join(filter(None, [missing and f"Install {missing}", unset and f"Set {unset}"]))


def _out_of_reach(images: list[str]) -> str:
    return f"{images[0]} is not in a registry of KIMO_SOURCE_REGISTRIES" if images else ""
