"""Choosing which files of a folder are sent, by .gitignore, .dockerignore and the names of secret files."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from kimo.core.app_files.errors import InvalidFile
from kimo.core.app_files.notes import NoteWriter, format_names
from kimo.core.app_files.packing import Members
from kimo.core.app_files.text_files import find_file, read_text

DOCKERIGNORE_NAMES = (".containerignore", ".dockerignore")
# pathspec has only git's syntax, in which `**.log` does not match in subfolders as it does for Docker.
DOCKER_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
# .env and .env.production have secrets in them. .env.example has only their names.
SECRET_NAME = re.compile(r"\.env(?!.*\.(example|sample|template|dist)$)(\..+)?", re.IGNORECASE)
ALWAYS_IGNORED = (".git", "__pycache__", ".DS_Store")

GitRules = dict[Path, GitIgnoreSpec]
"""The rules of each .gitignore that applies, by its folder, from the outermost to the innermost."""


class DockerRule(NamedTuple):
    """One line of the .dockerignore in `root`. An exception is a line that begins with `!`."""

    root: Path
    pattern: str
    regex: re.Pattern[str]
    is_exception: bool

    def matches(self, path: Path) -> bool:
        """Return whether the pattern matches the path or one of its parent folders."""
        return bool(self.regex.fullmatch(path.relative_to(self.root).as_posix()))


def select_files(
    folder: Path, note: NoteWriter, *, root: Path | None = None, secrets: Collection[Path] = ()
) -> Members:
    """Return the folder's contents to send, by relative name, parents first. Write notes about the rest.

    The user has named the folder, so no rule excludes it as a whole. `root` is the folder of the file that
    names it, whose rules apply too. `secrets` are left out like .env: unless .dockerignore has `!name`.
    """
    folder = folder.resolve()
    root = root.resolve() if root and folder.is_relative_to(root.resolve()) else folder
    docker_rules = _read_docker_rules(folder, root)
    # The paths that a `!` line names with no wildcard. They override every rule but a later line.
    forced = {rule.root / rule.pattern for rule in docker_rules if rule.is_exception}
    parents_of_forced = {parent for path in forced for parent in path.parents}
    secrets = {path.resolve() for path in secrets}
    selected, excluded = {}, defaultdict(list)
    pending = [(folder, _drop_rules_excluding(folder, _read_parent_git_rules(folder, root)), False)]
    while pending:
        parent, git_rules, is_parent_excluded = pending.pop()
        if spec := _read_gitignore(parent):
            git_rules = git_rules | {parent: spec}
        for path in sorted(parent.iterdir()):
            name, is_folder = path.relative_to(folder).as_posix(), path.is_dir() and not path.is_symlink()
            rule = next((rule for rule in reversed(docker_rules) if rule.matches(path)), None)
            if rule and not rule.is_exception:
                reason = ".dockerignore"
            elif path in forced:
                reason = ""
            else:
                reason = _find_exclusion_reason(path, is_folder, git_rules, secrets)
                if not reason and is_parent_excluded and not rule and forced.isdisjoint(path.parents):
                    reason = "its folder"
            if not reason:
                selected[name] = path
            elif not is_parent_excluded:
                excluded[reason].append(f"{name}/" if is_folder else name)
            may_have_exceptions = reason == ".dockerignore" and path.name != ".git" and bool(forced)
            if is_folder and (not reason or may_have_exceptions or path in parents_of_forced):
                inner_rules = _drop_rules_excluding(path, git_rules) if path in forced else git_rules
                pending.append((path, inner_rules, bool(reason)))
    for reason, names in sorted(excluded.items()):
        note(f"Left out ({reason}): {format_names(names, len(names))}")
    return selected


def _find_exclusion_reason(path: Path, is_folder: bool, git_rules: GitRules, secrets: set[Path]) -> str:
    """Return why a path is left out, apart from .dockerignore, or "" if it is sent."""
    real_path = Path(os.path.realpath(path)) if path.is_symlink() else path
    if real_path in secrets or SECRET_NAME.fullmatch(path.name) or SECRET_NAME.fullmatch(real_path.name):
        return "secrets"
    if path.name in ALWAYS_IGNORED:
        return "always"
    if not (is_folder or path.is_symlink() or path.is_file()):
        return "not a file"
    for folder, spec in reversed(git_rules.items()):  # The nearest .gitignore with a matching line decides.
        is_ignored = spec.check_file(path.relative_to(folder).as_posix() + ("/" if is_folder else "")).include
        if is_ignored is not None:
            return ".gitignore" if is_ignored else ""
    return ""


def _read_parent_git_rules(folder: Path, root: Path) -> GitRules:
    """Return the rules of the folder's parents, up to the top of the repository or else up to `root`."""
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), root)
    parents = [parent for parent in reversed(folder.parents) if parent.is_relative_to(top)]
    return {parent: _read_gitignore(parent) for parent in parents}


def _read_gitignore(folder: Path) -> GitIgnoreSpec:
    """Return the rules of the folder's own .gitignore, which are empty if it has none."""
    spec, file = GitIgnoreSpec([]), folder / ".gitignore"
    for line in read_text(file).split("\n") if file.is_file() else []:
        with suppress(ValueError, re.error):  # For git, too, an invalid line matches nothing.
            spec += GitIgnoreSpec.from_lines([line])
    return spec


def _drop_rules_excluding(folder: Path, git_rules: GitRules) -> GitRules:
    """Return the rules without the patterns that match the folder (`dist/`) or all in it (`dist/*`)."""
    kept = GitRules()
    for base, spec in git_rules.items():
        name = f"{folder.relative_to(base).as_posix()}/"
        # Only a wildcard matches a child whose name is NUL.
        others = [each for each in spec.patterns if not any(map(each.match_file, (name, f"{name}\0")))]
        kept[base] = GitIgnoreSpec(others)
    return kept


def _read_docker_rules(folder: Path, root: Path) -> list[DockerRule]:
    """Return the rules of the folder's .dockerignore, or else those of `root` that do not match the folder.

    Raise InvalidFile for an invalid pattern.
    """
    if not (file := find_file(folder, DOCKERIGNORE_NAMES) or find_file(root, DOCKERIGNORE_NAMES)):
        return []
    rules = []
    for number, line in enumerate(map(str.strip, read_text(file).split("\n")), 1):
        if line and not line.startswith("#"):
            pattern = posixpath.normpath(line.removeprefix("!").strip()).strip("/")
            expression = re.sub(r"\*\*/?|\[[^\]]+\]|\\?.", _translate_docker_token, pattern)
            try:
                regex = re.compile(f"{expression}(/.*)?", re.DOTALL)
            except re.error as error:
                message = f"{file}, line {number}: This pattern is not valid ({error.msg})."
                raise InvalidFile(message) from None
            rules.append(DockerRule(file.parent, pattern, regex, line.startswith("!")))
    return [rule for rule in rules if rule.root == folder or not rule.matches(folder)]


def _translate_docker_token(token: re.Match[str]) -> str:
    """Return the regex for one wildcard, [class] or possibly escaped character of a .dockerignore pattern."""
    is_class = token[0].startswith("[") and len(token[0]) > 1
    return token[0] if is_class else DOCKER_WILDCARDS.get(token[0], re.escape(token[0][-1]))
