import django.db.models.functions.text
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("catalog", "0002_keep_user_1000"),
        ("projects", "0001_initial"),
        ("sandboxes", "0001_initial"),
        ("volumes", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="session",
            name="has_run_command",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="session",
            name="keeps_files",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="session",
            name="discards_files",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="session",
            name="files_contact",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="session",
            name="files_wanted_until",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="session",
            name="has_name",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="session",
            name="line_id",
            field=models.CharField(blank=True, db_default="", default="", max_length=32),
        ),
        migrations.AddField(
            model_name="session",
            name="name",
            field=models.CharField(blank=True, db_default="", default="", max_length=100),
        ),
        migrations.AddField(
            model_name="session",
            name="taken_workspace_id",
            field=models.CharField(blank=True, db_default="", default="", max_length=32),
        ),
        migrations.AddField(
            model_name="session",
            name="workspace",
            field=models.CharField(
                choices=[
                    ("stored", "on the shared volume"),
                    ("removing", "being removed from there"),
                    ("removed", "removed"),
                    ("moved", "taken over by a later session"),
                    ("in_pod", "on its pod's own disk, as an earlier release had it"),
                ],
                db_default="in_pod",
                default="stored",
                max_length=8,
            ),
        ),
        migrations.AddField(
            model_name="session",
            name="workspace_kept_until",
            field=models.DateTimeField(null=True),
        ),
        migrations.AlterField(
            model_name="session",
            name="final_snapshot",
            field=models.BooleanField(default=None, null=True),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("has_name", True)), fields=["line_id"], name="session_by_line"
            ),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("sealed_secret_env", ""), _negated=True),
                fields=["final_snapshot_id"],
                name="session_with_secrets",
            ),
        ),
        migrations.AddConstraint(
            model_name="session",
            constraint=models.UniqueConstraint(
                models.F("project"),
                django.db.models.functions.text.Upper("name"),
                condition=models.Q(("has_name", True)),
                name="session_name",
            ),
        ),
    ]
