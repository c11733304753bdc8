"""Which files of a folder are sent, going by .gitignore and .dockerignore, and which are left out."""

import os
import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from kimo.cli import output
from kimo.cli.errors import Failure
from kimo.cli.loose import read_text

DOCKER_IGNORE_FILES = (".containerignore", ".dockerignore")
WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
# .env and .env.production hold secrets. .env.example shows their names.
SECRETS = re.compile(r"\.env(?!.*\.(example|sample|template|dist)$)(\..+)?", re.IGNORECASE)
CLUTTER = ("__pycache__", ".DS_Store")
MOST_LISTED = 20


class DockerRule(NamedTuple):
    pattern: str
    expression: re.Pattern[str]
    """It matches a path, or a path inside that."""
    keeps: bool


class GitRules(NamedTuple):
    folder: Path
    spec: GitIgnoreSpec


@dataclass
class Selection:
    """The contents of one folder, with parents before their children."""

    folder: Path
    paths: list[Path] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason for each path. Nothing inside a folder that is left out is listed."""

    def report(self) -> None:
        """Print what was left out, and why, to standard error."""
        for reason in sorted({*self.left_out.values()}):
            names = [name for name, why in self.left_out.items() if why == reason]
            more = f", and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else ""
            output.note(f"Left out ({reason}): {', '.join(names[:MOST_LISTED])}{more}")


def select(folder: Path, *, root: Path | None = None, secrets: Collection[Path] = ()) -> Selection:
    """Return what is sent of a folder that the user has named, and which is therefore not ignored itself.

    `root` is the folder of the file that names it, whose rules apply too. `secrets` are never sent.
    """
    selection = Selection(folder := folder.resolve())
    root = root.resolve() if root and folder.is_relative_to(root.resolve()) else folder
    docker_root = folder if _docker_file(folder) else root
    docker = _docker_rules(docker_root)
    if folder != docker_root:
        docker = [rule for rule in docker if not _matches(rule, folder, docker_root)]
    named = {docker_root / rule.pattern for rule in docker if rule.keeps}
    hidden = {path.resolve() for path in secrets}
    unseen = [(folder, _without_rules_for(folder, _inherited_git_rules(folder, root)), False)]
    while unseen:
        parent, git, is_parent_left_out = unseen.pop()
        git = git + _git_rules(parent)
        for path in sorted(parent.iterdir()):
            is_folder = path.is_dir() and not path.is_symlink()
            rule = next((rule for rule in reversed(docker) if _matches(rule, path, docker_root)), None)
            if is_dockerignored := bool(rule and not rule.keeps):
                reason = ".dockerignore"
            elif path in named:
                reason = ""
            else:
                reason = "secrets" if _is_secret(path, hidden) else _default_reason(path, git, is_folder)
                is_inside_named = any(each in named for each in path.parents)
                reason = reason or (
                    "its folder" if is_parent_left_out and not (rule or is_inside_named) else ""
                )
            if not reason:
                selection.paths.append(path)
            elif not is_parent_left_out:
                selection.left_out[path.relative_to(folder).as_posix() + "/" * is_folder] = reason
            may_hold_exceptions = is_dockerignored and path.name != ".git" and bool(named)
            if is_folder and (not reason or may_hold_exceptions or any(path in n.parents for n in named)):
                unseen.append((path, _without_rules_for(path, git) if path in named else git, bool(reason)))
    return selection


def _is_secret(path: Path, hidden: Collection[Path]) -> bool:
    """Return whether the path is, or is a link to, one of `hidden` or a file with a name such as .env."""
    real = Path(os.path.realpath(path)) if path.is_symlink() else path
    return real in hidden or any(SECRETS.fullmatch(each.name) for each in (path, real))


def _default_reason(path: Path, git: list[GitRules], is_folder: bool) -> str:
    """Return why a path that .dockerignore does not exclude is left out, or nothing if it is sent."""
    if path.name == ".git" or path.name in CLUTTER:
        return "always"
    if not (is_folder or path.is_symlink() or path.is_file()):
        return "not a file"
    for folder, spec in reversed(git):  # The nearest .gitignore that has a say decides.
        is_ignored = spec.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include
        if is_ignored is not None:
            return ".gitignore" if is_ignored else ""
    return ""


def _inherited_git_rules(folder: Path, root: Path) -> list[GitRules]:
    """Return the rules of the folders above, up to the top of the repository or else up to `root`."""
    top = next((each for each in (folder, *folder.parents) if (each / ".git").exists()), root)
    above = [each for each in reversed(folder.parents) if each.is_relative_to(top)]
    return [rules for each in above for rules in _git_rules(each)]


def _git_rules(folder: Path) -> list[GitRules]:
    if not (file := folder / ".gitignore").is_file():
        return []
    spec = GitIgnoreSpec([])
    for line in read_text(file).split("\n"):
        try:
            spec += GitIgnoreSpec.from_lines([line])
        except (ValueError, re.error):  # Git, too, takes such a line to match nothing.
            continue
    return [GitRules(folder, spec)]


def _without_rules_for(named: Path, git: list[GitRules]) -> list[GitRules]:
    """Return the rules without those that would exclude a folder which was named outright."""
    kept = []
    for folder, spec in git:
        name = f"{named.relative_to(folder).as_posix()}/"
        # dist/* leaves the folder in and all of its contents out, which is not meant either.
        others = [
            each for each in spec.patterns if not (each.match_file(name) or each.match_file(f"{name}\0"))
        ]
        kept.append(GitRules(folder, GitIgnoreSpec(others)))
    return kept


def _docker_file(folder: Path) -> Path | None:
    return next((folder / name for name in DOCKER_IGNORE_FILES if (folder / name).is_file()), None)


def _docker_rules(folder: Path) -> list[DockerRule]:
    file, rules = _docker_file(folder), []
    for number, line in enumerate(read_text(file).split("\n") if file else [], 1):
        if (line := line.strip()) and not line.startswith("#"):
            pattern = posixpath.normpath(line.removeprefix("!").strip()).strip("/")
            expression = re.sub(r"\*\*/?|\[[^\]]+\]|\\?.", _translated, pattern)
            try:
                compiled = re.compile(f"{expression}(/.*)?", re.DOTALL)
            except re.error as error:
                raise Failure(f"{file}, line {number}: This is no pattern ({error.msg}).") from None
            rules.append(DockerRule(pattern, compiled, line.startswith("!")))
    return rules


def _matches(rule: DockerRule, path: Path, root: Path) -> bool:
    return bool(rule.expression.fullmatch(path.relative_to(root).as_posix()))


def _translated(part: re.Match[str]) -> str:
    is_class = part[0].startswith("[") and len(part[0]) > 1
    return part[0] if is_class else WILDCARDS.get(part[0], re.escape(part[0][-1]))
