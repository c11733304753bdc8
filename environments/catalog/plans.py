"""Plans the build steps of a new template version, from its definition, the settings and installed tools."""

import shutil

from django.conf import settings

from environments.catalog import registries
from environments.catalog.definition import Definition
from environments.catalog.models import STEP_NAMES, BuildStep, Template
from environments.runtime import current
from kimo.core.errors import Forbidden, Invalid

State = BuildStep.State


def plan_steps(template: Template) -> list[BuildStep]:
    """Return the version's build steps in order, each either pending or skipped with a reason.

    Raises Invalid or Forbidden if it cannot be built, or a step that the operator requires cannot run.
    """
    definition = template.definition
    for image in definition.given_images:
        registries.check_image_owner(template, image)
    if definition.containerfile:
        check_buildable(by_staff=template.by_staff)
    if definition.base_image:
        _check_base_image(template, definition.base_image)
    if definition.setup_from:
        _check_setup_source(template)
    unreadable = [image for image in definition.given_images if not registries.is_allowed_source(image)]
    reasons = _skip_reasons(definition, unreadable)
    if definition.has_image or definition.given_images:
        for name in sorted(settings.REQUIRED_STEPS):
            if problem := reasons[name] or _describe_unreadable(unreadable):
                raise Invalid(f"The operator requires the step `{name}`, which cannot run. {problem}.")
    names = [name for name in STEP_NAMES if name != "unpack" or definition.archive]
    return [
        BuildStep(name, State.SKIPPED if reasons[name] else State.PENDING, reasons[name]) for name in names
    ]


def summarize(steps: list[BuildStep]) -> str:
    """Return a line that lists the passed and the skipped steps, such as "Passed: boot. Skipped: scan"."""
    passed = ", ".join(step.name for step in steps if step.state == State.PASSED)
    skipped = ", ".join(step.name for step in steps if step.state == State.SKIPPED)
    summary = f"Passed: {passed}" if passed else "Used as given"
    return f"{summary}. Skipped: {skipped}" if skipped else summary


def _skip_reasons(definition: Definition, unreadable: list[str]) -> dict[str, str]:
    """Return why each step is skipped, or "" if it runs. `unreadable` are images in unlisted registries."""
    if not definition.given_images:
        no_resolve = "It names no image"
    elif unreadable == definition.given_images:
        no_resolve = _describe_unreadable(unreadable)
    else:
        no_resolve = _describe_missing("skopeo")
    no_image = "" if definition.containerfile else no_resolve
    no_boot = "There is nothing new to try out" if no_image and not definition.setup else ""
    signing = {"KIMO_SIGNING_KEY": settings.SIGNING_KEY, "KIMO_REGISTRY": settings.REGISTRY}
    return {
        "build": "" if definition.containerfile else "It has no containerfile",
        "resolve": no_resolve,
        "sbom": no_image or _describe_missing("syft"),
        "scan": no_image or _describe_missing("syft", "osv-scanner", KIMO_ADVISORIES=settings.ADVISORIES),
        "sign": no_image or _describe_missing("cosign", **signing),
        "unpack": "",
        "setup": "" if definition.setup else "It has no setup",
        "boot": no_boot if definition.boot_check else "Its boot_check is off",
    }


def check_buildable(*, by_staff: bool) -> None:
    """Raise Invalid if this Kimo cannot build a Containerfile, or Forbidden if only staff may build one."""
    if settings.RUNTIME == "local" and (found := current.cached_isolation()).problem:
        raise Invalid.field("containerfile", f"It cannot be built, because {found.problem}. {found.fix}.")
    needs_registry = settings.REGISTRY or settings.RUNTIME != "local"
    if needs_registry and (fix := _describe_missing("skopeo", KIMO_REGISTRY=settings.REGISTRY)):
        raise Invalid.field("containerfile", f"This Kimo is not set up to build images. {fix}.")
    if not (by_staff or current.workloads().confines_builders()):
        raise Forbidden(
            "Builds have no user namespace of their own here, so only staff may post a containerfile."
        )


def _check_base_image(template: Template, image: str) -> None:
    """Raise Invalid unless Kimo has built the image for this organization, or may fetch it."""
    if registries.find_base_owner(template):
        return
    registries.check_image_owner(template, image)
    if not registries.is_allowed_source(image):
        raise Invalid.field("base_image", f"{_describe_unreadable([image])}.")
    if fix := _describe_missing("skopeo"):
        raise Invalid.field("base_image", f"This Kimo is not set up to fetch images. {fix}.")


def _check_setup_source(template: Template) -> None:
    """Raise Invalid unless `setup_from` is a version of this organization, and replaces no other files."""
    definition = template.definition
    if definition.files or definition.archive:
        raise Invalid.field("setup_from", "Give this, or `files` and `archive`, and not both.")
    versions = Template.objects.filter(organization=template.organization_id)
    if not versions.filter(pk=definition.setup_from).exclude(state=Template.State.FAILED).exists():
        raise Invalid.field("setup_from", "Give the id of a template version that has not failed.")


def _describe_missing(*tools: str, **required_settings: object) -> str:
    """Return which of the tools to install and which of the settings to set, or "" if none is missing."""
    missing = " and ".join(tool for tool in tools if not shutil.which(tool))
    unset = " and ".join(name for name, value in required_settings.items() if not value)
    return ". ".join(f"{verb} {names}" for verb, names in (("Install", missing), ("Set", unset)) if names)


def _describe_unreadable(images: list[str]) -> str:
    return f"{images[0]} is not in a registry of KIMO_SOURCE_REGISTRIES" if images else ""
