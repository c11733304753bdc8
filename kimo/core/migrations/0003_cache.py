"""Creates the table of Django's database cache, which holds the limits on sign-in attempts."""

from typing import Any

from django.core.management import call_command
from django.db import migrations


def create_cache_table(apps: Any, schema_editor: Any) -> None:
    call_command("createcachetable", "core_cache", database=schema_editor.connection.alias, verbosity=0)


class Migration(migrations.Migration):
    dependencies = [("core", "0002_plainer_names")]
    operations = [migrations.RunPython(create_cache_table, migrations.RunPython.noop)]
