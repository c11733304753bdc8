from django.apps import AppConfig


class WorkloadsConfig(AppConfig):
    name = "environments.workloads"
    label = "control"  # It names the app's tables and migrations.
