"""Renames in Python only. The tables, columns and indexes stay as they are."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("projects", "0001_initial"),
        ("runs", "0001_initial"),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RemoveConstraint(
                    model_name="run",
                    name="run_slot",
                ),
                migrations.RemoveIndex(
                    model_name="run",
                    name="run_by_workplace",
                ),
                migrations.RemoveIndex(
                    model_name="run",
                    name="run_queue",
                ),
                migrations.AlterField(
                    model_name="run",
                    name="workplace_id",
                    field=models.CharField(db_collation="C", db_column="workplace_id", max_length=32),
                ),
                migrations.RenameField(
                    model_name="run",
                    old_name="workplace_id",
                    new_name="target_id",
                ),
                migrations.AlterField(
                    model_name="run",
                    name="workplace_kind",
                    field=models.CharField(db_column="workplace_kind", max_length=32),
                ),
                migrations.RenameField(
                    model_name="run",
                    old_name="workplace_kind",
                    new_name="target_kind",
                ),
                migrations.AddIndex(
                    model_name="run",
                    index=models.Index(fields=["target_id", "-created_at", "-id"], name="run_by_workplace"),
                ),
                migrations.AddIndex(
                    model_name="run",
                    index=models.Index(
                        condition=models.Q(("state__in", ("queued", "running"))),
                        fields=["target_id", "created_at"],
                        name="run_queue",
                    ),
                ),
                migrations.AddConstraint(
                    model_name="run",
                    constraint=models.UniqueConstraint(
                        condition=models.Q(("state", "running")),
                        fields=("target_id", "slot"),
                        name="run_slot",
                    ),
                ),
            ]
        )
    ]
