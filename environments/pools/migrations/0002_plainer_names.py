"""Renames in Python only. The tables, columns and indexes stay as they are."""

import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("pools", "0001_initial"),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField(
                    model_name="pool",
                    name="resting_until",
                    field=models.DateTimeField(db_column="resting_until", default=django.utils.timezone.now),
                ),
                migrations.RenameField(
                    model_name="pool",
                    old_name="resting_until",
                    new_name="backoff_until",
                ),
            ]
        )
    ]
