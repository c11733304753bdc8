"""Renames in Python only. The tables, columns and indexes stay as they are."""

from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0001_initial"),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RenameModel(
                    old_name="Tries",
                    new_name="ThrottleCounter",
                ),
                migrations.AlterModelTable(
                    name="throttlecounter",
                    table="core_tries",
                ),
            ]
        )
    ]
