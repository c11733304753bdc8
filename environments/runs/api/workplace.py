from environments.runs.api.files import FilesViewSet
from environments.runs.api.terminals import TerminalsViewSet


class WorkplaceViewSet(TerminalsViewSet, FilesViewSet):
    """The routes that a session and an environment both have: runs, files and terminals."""
