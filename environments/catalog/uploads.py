"""Registers the template of an app whose folder is uploaded as an archive, as `kimo deploy` would."""

import asyncio
import logging
import re
import subprocess
from collections.abc import AsyncIterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rest_framework.serializers import ValidationError

from environments.catalog import contexts, lifecycle
from environments.catalog.fields import VariablesField
from environments.catalog.models import Template
from environments.catalog.serializers import TemplateInput
from kimo.core.api.errors import to_invalid
from kimo.core.app_files import upload_reader
from kimo.core.app_files.documents import Document
from kimo.core.app_files.errors import InvalidFile
from kimo.core.app_files.unpacking import SHRINK_HINT
from kimo.core.app_files.upload_reader import ReadRequest, ReadResult
from kimo.core.db.connections import in_thread
from kimo.core.db.ids import new_id
from kimo.core.errors import Invalid, TooLarge
from kimo.core.scheduling.fairness import FairExecutor, working_for
from kimo.core.storage import spool
from projects.models import Organization

MAX_BYTES = 512 * 2**20
# The folders before a file's name, its extension, and the " (2)" that a browser adds to a download.
FILENAME_EXTRAS = re.compile(r"^.*[/\\]|( \(\d+\))?(\.zip|\.tgz|\.tar(\.\w+)?)$", re.IGNORECASE)

executor = FairExecutor(2, "uploads")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UploadOverrides:
    """What the user gives beside the archive. Each may be empty."""

    command: str | None = None
    """As `kimo deploy --command`."""
    ports: str | int | Sequence[Any] | None = None
    """As `kimo deploy --port`, or a definition's `ports`."""
    default_name: str | None = None
    """The template's name unless a kimo.yaml gives one. By default it is the folder's, or the archive's."""


NO_OVERRIDES = UploadOverrides()


class UploadedApp(NamedTuple):
    template: Template
    """The app's version. It may still be building, and is an existing one if nothing has changed."""
    secret_env: dict[str, str]
    """The variables of the definition's `env_file`, for the environment. A template holds no secrets."""
    notes: list[str]
    """What `kimo deploy` would print, such as which files were left out."""


async def register_upload(
    organization: Organization,
    body: AsyncIterable[bytes],
    *,
    filename: str,
    overrides: UploadOverrides = NO_OVERRIDES,
    actor: str,
    by_staff: bool = False,
) -> UploadedApp:
    """Register the app in a zip or tar archive of its folder, and return its template, secrets and notes.

    Raises InvalidFile if the archive or the app is invalid, TooLarge if the body is over MAX_BYTES,
    SpoolFull if the server has no room, and whatever `lifecycle.register` raises.
    """
    with working_for(organization.pk):
        await in_thread(None, contexts.check_limits, organization.pk, 0)
        with spool.translate_os_errors(), spool.temporary_folder(new_id("app")) as folder:
            await _receive(body, archive := folder.absolute() / "upload")
            request = ReadRequest(
                archive=str(archive),
                overrides=_to_fields(overrides),
                name=overrides.default_name or "",
                fallback_name=FILENAME_EXTRAS.sub("", filename[-255:]),
                room_bytes=spool.room_bytes(),
            )
            register = partial(_read_and_register, organization, request, actor=actor, by_staff=by_staff)
            return await in_thread(executor, register)


async def _receive(body: AsyncIterable[bytes], archive: Path) -> None:
    """Write the body to a file. Raises TooLarge as soon as it is over MAX_BYTES."""
    with archive.open("wb") as file:
        async for chunk in body:
            if file.tell() + len(chunk) > MAX_BYTES:
                raise TooLarge(f"An archive can be {MAX_BYTES // 2**20} MiB at most. {SHRINK_HINT}")
            spool.check_room()
            await asyncio.to_thread(file.write, chunk)


def _to_fields(overrides: UploadOverrides) -> dict[str, Any]:
    """Return the overrides that were given, as fields of a definition."""
    ports = overrides.ports or []
    each_port = [ports] if isinstance(ports, int) else ports
    if not isinstance(each_port, str):
        each_port = [str(port) if isinstance(port, int) else port for port in each_port]
    fields = {"command": (overrides.command or "").strip(), "ports": each_port}
    return {name: value for name, value in fields.items() if value}


def _read_and_register(organization: Organization, request: ReadRequest, **attribution: Any) -> UploadedApp:
    """Read the archive, validate what it defines, and only then store its files and register it."""
    with spool.temporary_folder(new_id("app")) as workspace:
        try:
            app = upload_reader.read(request, workspace)
        except subprocess.CalledProcessError as error:
            log.error("The reader of an upload exited with %s: %s", error.returncode, error.stderr[-4000:])
            raise InvalidFile("The archive cannot be read. Make it again, or use `kimo deploy`.") from None
        document = Document(app.source, None, app.fields, app.lines)
        archives = {digest: Path(path) for digest, path in app.archives.items()}
        try:
            fields = _validate(app)
            template, _ = lifecycle.register_with_archives(organization, archives, **attribution, **fields)
        except Invalid as error:
            raise InvalidFile("\n".join(document.explain(error.fields or {"body": error.message}))) from None
    return UploadedApp(template, app.secret_env, app.notes)


def _validate(app: ReadResult) -> dict[str, Any]:
    """Return the definition as the API would accept it. Raises Invalid if it, or a secret, is not valid."""
    try:
        VariablesField().run_validation(app.secret_env)
    except ValidationError as error:
        raise to_invalid({"env_file": error.detail}) from None
    serializer = TemplateInput(data=app.fields)
    if not serializer.is_valid():
        raise to_invalid(serializer.errors)
    return serializer.validated_data
