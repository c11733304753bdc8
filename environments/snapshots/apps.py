from django.apps import AppConfig


class SnapshotsConfig(AppConfig):
    name = "environments.snapshots"

    def ready(self) -> None:
        from environments.control.kinds import registry
        from environments.snapshots.kind import Snapshots
        from environments.snapshots.models import Snapshot

        registry[Snapshot.kind] = Snapshots()
