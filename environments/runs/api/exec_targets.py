from collections.abc import Callable
from typing import Any

from rest_framework.request import Request
from rest_framework.response import Response

from environments.runs.api.contexts import CONTEXT_ACTIONS, CodeContextsViewSet
from environments.runs.api.files import FILE_ACTIONS, FilesViewSet
from environments.runs.api.terminals import TerminalsViewSet
from environments.snapshots.models import Snapshot
from environments.snapshots.serializers import SnapshotSerializer
from environments.workloads.logins import Login
from environments.workloads.serializers import LoginSerializer, PortInput
from environments.workloads.views import WorkloadViewSet
from kimo.core.api.views import verb

EXEC_ACTIONS = (
    *(*FILE_ACTIONS, *CONTEXT_ACTIONS, *TerminalsViewSet.repeatable, "run", "list_runs"),
    *("list_terminals", "get_terminal", "delete_terminal", "read_terminal"),
)


class ExecViewSet(WorkloadViewSet, TerminalsViewSet, CodeContextsViewSet, FilesViewSet):
    """The routes of a workload in which commands can be run: runs, contexts, files and terminals."""

    repeatable = (*TerminalsViewSet.repeatable, "restart_context")


class ExecTargetViewSet(ExecViewSet):
    """The routes that a session and an environment both have: runs, files, terminals and a login."""

    log_in: Callable[..., Login]
    exec_actions = (*EXEC_ACTIONS, "login")

    @verb(PortInput, LoginSerializer)
    def login(self, request: Request, id: str) -> Response:
        """Create a one-time link that logs a browser in to the workload."""
        login = self.log_in(self.get_object(), **self.parse_body(PortInput), scope=self.scope)
        return Response(LoginSerializer(login).data)

    def reload_serializer(self, subject: str) -> Any:
        """Return a serializer for the object with that id, freshly read. It may be a snapshot."""
        if subject.startswith(Snapshot.id_prefix):
            return SnapshotSerializer(Snapshot.objects.get(pk=subject))
        return super().reload_serializer(subject)
