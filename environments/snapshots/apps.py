from django.apps import AppConfig


class SnapshotsConfig(AppConfig):
    name = "environments.snapshots"

    def ready(self) -> None:
        from environments.snapshots.kind import Snapshots

        Snapshots().register()
