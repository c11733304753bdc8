"""Makes the definition and the context of a template version from a build's base and scripts."""

import hashlib
import io
import re
import shlex
import tarfile
from pathlib import Path
from typing import Any

from environments.catalog import contexts, registries
from environments.catalog.pods import IDLE_COMMAND
from environments.compat.e2b.templates import upload_lifecycle
from environments.compat.e2b.templates.bases import BuildBase
from environments.compat.e2b.templates.models import CopiedFiles
from environments.compat.e2b.templates.recipes import DEFAULT_USER, HOME, Recipe, StepScript
from environments.runtime.spec import USER_ID
from kimo.core.errors import Invalid, TooLarge
from kimo.core.storage import objects, spool

STEPS_LIBRARY = Path(__file__).with_name("steps.sh")
START_SCRIPT = Path(__file__).with_name("start.sh").read_text()
READY_FILE = "/tmp/.kimo-ready"
BUILD_FOLDER = "/.kimo-build"
RUN_CONTEXT = 'mkdir /tmp/kimo-build && tar -xof "$CONTEXT" -C /tmp/kimo-build && sh /tmp/kimo-build/setup.sh'
# The workspace's own folder may belong to root, so only its entries are copied.
COPY_HOME = f'find {HOME} -mindepth 1 -maxdepth 1 -exec sh -c \'cp -a "$@" "$WORKSPACE"\' sh {{}} +'
# The SDK's `wait_for_port`, in its two spellings. Few images have `ss`.
WAIT_FOR_PORT = re.compile(r'ss -tuln \| grep :(\d{1,5})|\[ -n "\$\(ss -Htuln sport = :(\d{1,5})\)" \]')
NO_IMAGE = (
    "Kimo cannot build on its default image here. {} The steps therefore run as `user`, and not as root. "
    "For apt_install(), system folders or another user, start from an image, as with from_python_image()."
)


def make_fields(base: BuildBase, scripts: list[StepScript], context_digest: str) -> dict[str, Any]:
    """Return the version's definition as the API takes it. Raises Invalid if the base cannot serve."""
    recipe = base.recipe
    fields = base.fields | {"context": context_digest, "workspace_alias": HOME, "workdir": recipe.workdir}
    if recipe.start_command or recipe.ready_command or not base.image:
        fields |= {"command": _make_command(recipe), "ready_file": READY_FILE}
    if base.image:
        return _with_image(fields, base, scripts)
    if recipe.user != DEFAULT_USER or fields.get("user", USER_ID) != USER_ID:
        raise Invalid(NO_IMAGE.format(base.why_no_image))
    return fields | {"setup": RUN_CONTEXT}


def write_context(path: Path, base: BuildBase, scripts: list[StepScript], copied: list[CopiedFiles]) -> str:
    """Write a tar archive of the scripts and the unopened uploads, and return its digest. Raises TooLarge.

    The same build gives the same archive, and so the same version.
    """
    if sum(each.size_bytes for each in copied) > contexts.MAX_BYTES:
        raise TooLarge(upload_lifecycle.TOO_LARGE)
    texts = {f"{script.name}.sh": _make_script(script) for script in scripts}
    texts[STEPS_LIBRARY.name] = STEPS_LIBRARY.read_text()
    if not base.image:
        texts["setup.sh"] = _make_setup_script(base, scripts)
    with tarfile.open(path, "w") as archive:
        for name, text in texts.items():
            archive.addfile(_describe(name, len(data := text.encode())), io.BytesIO(data))
        for upload in copied:
            spool.check_room()
            with (part := path.with_suffix(".part")).open("w+b") as file:
                file.writelines(objects.read_chunks(upload.key))
                file.seek(0)
                archive.addfile(_describe(f"{upload.files_hash}.tar", upload.size_bytes), file)
            part.unlink()
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def _with_image(fields: dict[str, Any], base: BuildBase, scripts: list[StepScript]) -> dict[str, Any]:
    """Return the fields with a Containerfile, and a `setup` that copies /home/user to the workspace."""
    recipe, source = base.recipe, base.image
    # The builder's pod pulls any other image by itself, which it can do only if that is public.
    if base.is_built or base.login or registries.is_allowed_source(source):
        fields, source = fields | {"base_image": source}, "localhost/base"
    if base.login:
        fields["registry_auth"] = {"username": base.login.username, "password": base.login.password}
    lines, user = [f"FROM {source}", "WORKDIR /", f"COPY . {BUILD_FOLDER}/"], None
    for script in scripts:
        lines += ["", f"# {script.name}: {script.summary}"]
        if script.user != user:
            lines.append(f"USER {'0:0' if script.user == 'root' else script.user}")
        lines.append(f'RUN ["/bin/sh", "{BUILD_FOLDER}/{script.name}.sh"]')
        user = script.user
    lines += ["", f"USER {recipe.user}", ""]
    env = {name: value for name, value in fields.get("env", {}).items() if name != "HOME"}
    env |= {"HOME": recipe.home} if recipe.home != HOME else {}
    return fields | {"containerfile": "\n".join(lines), "setup": COPY_HOME, "env": env, "user": None}


def _make_command(recipe: Recipe) -> list[str]:
    """Return the command that runs the start command, makes READY_FILE when that is ready, and then idles."""
    ready = recipe.ready_command
    if match := WAIT_FOR_PORT.fullmatch(ready):
        pattern = f":{int(match[1] or match[2]):04X} 0+:0000 0[A7] "
        ready = f"grep -Eqs '{pattern}' /proc/net/tcp /proc/net/tcp6 /proc/net/udp /proc/net/udp6"
    scripts = [recipe.with_variables(each) if each else "" for each in (recipe.start_command, ready)]
    return ["sh", "-c", START_SCRIPT, "sh", recipe.workdir, *scripts, *IDLE_COMMAND]


def _make_script(script: StepScript) -> str:
    heading = shlex.quote(f"[{script.name}] {script.summary}")
    return f'. "${{0%/*}}/{STEPS_LIBRARY.name}"\necho {heading}\n{script.code}\n'


def _make_setup_script(base: BuildBase, scripts: list[StepScript]) -> str:
    """Return the script that runs the others in order. After a failure, its last line names the script."""
    return f"""for name in {" ".join(script.name for script in scripts)}; do
    sh "${{0%/*}}/$name.sh" && continue
    code=$?
    echo {shlex.quote(NO_IMAGE.format(base.why_no_image))}
    echo "The script ${{0%/*}}/$name.sh has failed"
    exit $code
done
"""


def _describe(name: str, size: int) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.size = size
    return member
