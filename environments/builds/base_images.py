"""Fetches a version's `base_image` and copies it into the builder pod, which thus needs no login."""

from collections.abc import Iterator
from pathlib import Path

from environments.builds import images, skopeo, step_pods, tools
from environments.builds.outcomes import StepFailed
from environments.catalog import logs, registries
from environments.catalog.models import Template
from environments.guest.client import Guest, Location
from environments.runtime import layouts
from environments.runtime.spec import registry_of

# The OCI layout that build.sh looks for.
FOLDER = "base"


def send(template: Template, guest: Guest) -> None:
    """Upload the version's base image to the builder pod, as an OCI layout. Raises `StepFailed`."""
    with tools.open_runner(template) as runner:
        try:
            layout = _fetch(runner)
        except StepFailed as error:
            raise StepFailed(f"{error}, for the image {template.definition.base_image}") from None
        for path in filter(Path.is_file, layout.rglob("*")):
            target = Location("WORKSPACE", f"{FOLDER}/{path.relative_to(layout)}")
            step_pods.put_file(guest, target, _read_chunks(runner, path))


def _fetch(runner: tools.ToolRunner) -> Path:
    """Return a folder with the base image: where Kimo stores it, or a copy from its registry."""
    template, given = runner.template, runner.template.definition.base_image
    assert given
    owner = registries.find_base_owner(template)
    if owner and registry_of(given) == registries.LOCAL_STORE_HOST:
        if not (layout := registries.layout_path(owner)).exists():
            raise StepFailed("Kimo no longer has its files")
        return layout
    if not (owner or registries.is_allowed_source(given)):
        raise StepFailed("Its registry is no longer in KIMO_SOURCE_REGISTRIES")
    pinned = images.pin(runner, given, *layouts.split_name(given))
    logs.add_status_line(template, f"Fetching {pinned}")
    skopeo.read(runner, "copy", f"docker://{pinned}", f"oci:{FOLDER}", given=given)
    layouts.check_image(runner.folder / FOLDER, runner.check_can_continue)
    return runner.folder / FOLDER


def _read_chunks(runner: tools.ToolRunner, path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            runner.check_can_continue()
            yield chunk
