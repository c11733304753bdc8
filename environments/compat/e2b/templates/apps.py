from django.apps import AppConfig


class E2BTemplatesConfig(AppConfig):
    name = "environments.compat.e2b.templates"
    label = "e2b"  # It names the app's tables and migrations.
