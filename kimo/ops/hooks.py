"""Finds what the apps contribute to operations. An app's `ops` module may define any of these names:

RETENTION_RULES: a list of `retention.Rule`, applied in that order.
database_metrics(), redis_metrics(totals): yield `metrics.Metric` for GET /metrics.
after_restore(restore): adapts the app's rows to a restored backup, and yields notes for the operator.
finish_restore(restore): does the same, after every app's `after_restore`.
set_up(demo_organization): runs in each `kimo manage setup`, and may return lines to print, by their labels.
purge_project(project, actor), purge_organization(organization, actor): take the next step in removing all
    that the app has of it, and return whether nothing is left. Later apps finish before earlier ones begin.
after_reseal(): runs once `kimo manage reseal` has moved the secrets to a new key.
diagnose(): returns the checks that `kimo doctor` shows. It must not use the database, which may be down.
diagnose_with_database(): returns more of them, and is called only if the database and Redis work.
"""

from importlib import import_module
from typing import Any

from django.apps import apps
from django.utils.module_loading import module_has_submodule


def find(name: str) -> list[Any]:
    """Return the value of that name in each `ops` module that has it, in the order of INSTALLED_APPS."""
    with_ops = (app for app in apps.get_app_configs() if module_has_submodule(app.module, "ops"))
    modules = (import_module(f"{app.name}.ops") for app in with_ops)
    return [getattr(module, name) for module in modules if hasattr(module, name)]
