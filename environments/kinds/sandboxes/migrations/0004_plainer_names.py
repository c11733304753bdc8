"""Renames in Python only. The tables, columns and indexes stay as they are."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0003_default_final_snapshot"),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField(
                    model_name="session",
                    name="applied_turn",
                    field=models.IntegerField(db_column="applied_turn", default=0),
                ),
                migrations.RenameField(
                    model_name="session",
                    old_name="applied_turn",
                    new_name="applied_pause_serial",
                ),
                migrations.AlterField(
                    model_name="session",
                    name="turn",
                    field=models.PositiveIntegerField(db_column="turn", default=0),
                ),
                migrations.RenameField(
                    model_name="session",
                    old_name="turn",
                    new_name="pause_serial",
                ),
                migrations.AlterField(
                    model_name="session",
                    name="thawed_turn",
                    field=models.PositiveIntegerField(db_column="thawed_turn", default=0),
                ),
                migrations.RenameField(
                    model_name="session",
                    old_name="thawed_turn",
                    new_name="thawed_pause_serial",
                ),
            ]
        )
    ]
