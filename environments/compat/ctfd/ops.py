"""The deletion of a project's CTFd challenges."""

from environments.compat.ctfd.models import Challenge
from kimo.ops.retention import delete_all
from projects.models import Project


def purge_project(project: Project, actor: str) -> bool:
    return delete_all(Challenge, project=project)
