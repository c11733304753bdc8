"""Renames in Python only. The tables, columns and indexes stay as they are."""

from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [
        ("workspaces", "0003_first_versions"),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RemoveField(
                    model_name="update",
                    name="source_revision",
                ),
            ]
        )
    ]
