"""Translates the SDK's steps into shell scripts, which call the functions of steps.sh.

Each step is a script of its own in the build's context. Users' text is only ever a quoted word in one of
those, and so never part of a Containerfile's syntax.
"""

import posixpath
import re
import shlex
from typing import NamedTuple

from msgspec import Struct

from environments.compat.e2b.templates import variables
from kimo.core.errors import Invalid

DEFAULT_USER, HOME = "user", "/home/user"
FIRST_SCRIPT, LAST_SCRIPT = "base", "finalize"
ACCOUNT = re.compile(r"\w[\w.-]{0,31}(:\w[\w.-]{0,31})?", re.ASCII)
GLOB_CHARACTERS = re.compile(r"[*?\[{]")
MAX_SUMMARY_LENGTH = 100


class SdkStep(NamedTuple):
    type: str
    args: list[str]
    files_hash: str = ""


class StepScript(NamedTuple):
    name: str
    """What the SDK calls the step: FIRST_SCRIPT, its number from 1, or LAST_SCRIPT."""
    summary: str
    user: str
    code: str


class Recipe(Struct):
    """What a build's steps have set. A build from that template goes on from here."""

    format: int = 1
    user: str = DEFAULT_USER
    chosen_workdir: str = ""
    env: dict[str, variables.Value] = {}
    start_command: str = ""
    ready_command: str = ""
    summaries: list[str] = []
    """A line for each of the build's own steps."""

    @property
    def home(self) -> str:
        name = self.user.partition(":")[0]
        if name in ("root", "0"):
            return "/root"
        return HOME if name.isdecimal() else f"/home/{name}"

    @property
    def workdir(self) -> str:
        return self.chosen_workdir or self.home

    def with_variables(self, command: str) -> str:
        """Return a script for a login shell that exports the build's variables, and then runs the command."""
        lines = ['export PATH="$PATH:$HOME/.local/bin"', variables.to_exports(self.env), command]
        return "\n".join(filter(None, lines))


def translate(recipe: Recipe, steps: list[SdkStep]) -> list[StepScript]:
    """Apply the steps to the recipe, and return the build's scripts in order. Raises Invalid."""
    scripts = [StepScript(FIRST_SCRIPT, "Prepare the base", "root", _call("prepare", recipe.user))]
    recipe.summaries = []
    for number, step in enumerate(steps, 1):
        try:
            detail, user, code = TRANSLATORS[step.type](recipe, step)
        except Invalid as error:
            raise Invalid(f"Step {number} ({step.type}): {error.message}") from None
        recipe.summaries.append(summary := _summarize(f"{step.type} {detail}"))
        if code:
            scripts.append(StepScript(str(number), summary, user, code))
    finish = _call("finish", recipe.user, recipe.home, recipe.workdir)
    return [*scripts, StepScript(LAST_SCRIPT, "Gather the files that a sandbox keeps", "root", finish)]


def _run(recipe: Recipe, step: SdkStep) -> tuple[str, str, str]:
    command, user = _arguments(step, required=1, total=2)
    user = _account(recipe, user)
    return command, user, _call("run", user, recipe.workdir, recipe.with_variables(command))


def _copy(recipe: Recipe, step: SdkStep) -> tuple[str, str, str]:
    pattern, target, user, mode = _arguments(step, required=2, total=4)
    source = posixpath.normpath(pattern.replace("\\", "/") if "/" not in pattern else pattern)
    if source.split("/")[0] in ("", ".."):
        raise Invalid("The source must be a relative path inside the build's folder.")
    if not re.fullmatch(r"([0-7]{1,5})?", mode):
        raise Invalid("The mode must be an octal number.")
    if not step.files_hash:
        raise Invalid("It has no `filesHash`.")
    before_glob = posixpath.dirname(GLOB_CHARACTERS.split(source)[0]) or "."
    glob_folder = before_glob if GLOB_CHARACTERS.search(source) else ""
    call = _call("copy", _account(recipe, user), recipe.workdir, step.files_hash, source, glob_folder, mode)
    return (
        f"{pattern} {target}",
        "root",
        f"{call} {variables.to_shell(_path(recipe, target), keeps_unset=True)}",
    )


def _set_variables(recipe: Recipe, step: SdkStep) -> tuple[str, str, str]:
    names, values = step.args[::2], step.args[1::2]
    if len(names) != len(values) or not all(map(variables.NAME.fullmatch, names)):
        raise Invalid("Each variable needs a value, and a name of letters, digits and _.")
    for name, value in zip(names, values, strict=True):
        recipe.env[name] = variables.expand(value, recipe.env)
        variables.to_exports(recipe.env)
    return " ".join(names), "", ""


def _set_workdir(recipe: Recipe, step: SdkStep) -> tuple[str, str, str]:
    (given,) = _arguments(step, required=1, total=1)
    path, *unknown = _path(recipe, given)
    if unknown:
        raise Invalid(f"The variable {unknown[0][:50]} must be set by an earlier step.")
    recipe.chosen_workdir = posixpath.normpath("/" + posixpath.join(recipe.workdir, path).lstrip("/"))
    if len(recipe.chosen_workdir) > 1024:
        raise Invalid("The path can be 1024 characters at most.")
    return given, "root", _call("make_folder", recipe.user, recipe.workdir)


def _set_user(recipe: Recipe, step: SdkStep) -> tuple[str, str, str]:
    recipe.user = _account(recipe, _arguments(step, required=1, total=1)[0])
    return recipe.user, "root", _call("add_user", recipe.user, recipe.home)


TRANSLATORS = {"RUN": _run, "COPY": _copy, "ENV": _set_variables, "WORKDIR": _set_workdir, "USER": _set_user}
"""Each applies a step to the recipe, and returns a description, the user of its script, and any script."""


def _arguments(step: SdkStep, *, required: int, total: int) -> list[str]:
    """Return the step's arguments, padded with "" to `total`. Raises Invalid for too few or too many."""
    padded = step.args + [""] * (total - len(step.args))
    if len(padded) > total or not all(padded[:required]):
        raise Invalid("An argument is missing or empty, or there are too many.")
    return padded


def _account(recipe: Recipe, given: str) -> str:
    """Return the `user` or `user:group` that is given, or else the recipe's. Raises Invalid."""
    account, *unknown = variables.expand(given or recipe.user, recipe.env)
    if unknown or not ACCOUNT.fullmatch(account):
        raise Invalid(f"{given[:50]!r} is not the name or number of a user.")
    return account


def _path(recipe: Recipe, given: str) -> variables.Value:
    with_home = re.sub(r"^~(?=/|$)", "$HOME", given)
    return variables.expand(with_home, {"HOME": [recipe.home]} | recipe.env)


def _call(function: str, *arguments: str) -> str:
    return f"{function} {shlex.join(arguments)}"


def _summarize(text: str) -> str:
    """Return the start of the text as one line of printable ASCII, which is safe in a comment."""
    line = re.sub(r"[^ -~]|\\", "?", " ".join(text.split()))
    return line if len(line) <= MAX_SUMMARY_LENGTH else f"{line[: MAX_SUMMARY_LENGTH - 3]}..."
