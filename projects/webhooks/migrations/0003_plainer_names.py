"""Renames in Python only. The tables, columns and indexes stay as they are."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("webhooks", "0002_lease"),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField(
                    model_name="delivery",
                    name="counts",
                    field=models.BooleanField(db_column="counts", default=True),
                ),
                migrations.RenameField(
                    model_name="delivery",
                    old_name="counts",
                    new_name="is_counted",
                ),
            ]
        )
    ]
