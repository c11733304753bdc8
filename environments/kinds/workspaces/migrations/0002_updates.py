import django.db.models.deletion
import django.utils.timezone
import django_fsm
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("catalog", "0002_keep_user_1000"), ("workspaces", "0001_initial")]

    operations = [
        # The table keeps its name, because the previous release goes on serving while this runs.
        migrations.AlterModelTable("publication", "workspaces_publication"),
        migrations.RenameModel("Publication", "Update"),
        migrations.AddField(
            model_name="environment",
            name="busy",
            field=models.JSONField(null=True),
        ),
        migrations.CreateModel(
            name="Manifest",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("content", models.BinaryField()),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.AddField(
            model_name="environment",
            name="manifest_id",
            field=models.CharField(blank=True, db_default="", default="", max_length=32),
        ),
        migrations.AddField(
            model_name="environment",
            name="delivered_snapshot_id",
            field=models.CharField(blank=True, db_default="", default="", max_length=32),
        ),
        migrations.AddField(
            model_name="environment",
            name="files_contact",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="environment",
            name="files_wanted_until",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="environment",
            name="sealed_good_variables",
            field=models.TextField(blank=True, db_default="", default=""),
        ),
        migrations.AddField(
            model_name="environment",
            name="good_versions",
            field=models.JSONField(db_default=[], default=list),
        ),
        migrations.AddField(
            model_name="environment",
            name="last_update",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="workspaces.update",
            ),
        ),
        migrations.AddField(
            model_name="environment",
            name="next_snapshot_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="environment",
            name="snapshot_every_s",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="environment",
            name="snapshot_id",
            field=models.CharField(blank=True, db_default="", default="", max_length=32),
        ),
        migrations.AddField(
            model_name="environment",
            name="snapshot_keep",
            field=models.PositiveSmallIntegerField(db_default=7, default=7),
        ),
        migrations.AddField(
            model_name="update",
            name="cause",
            field=models.CharField(
                choices=[
                    ("template", "Template"),
                    ("deploy", "Deploy"),
                    ("rollback", "Rollback"),
                    ("publish", "Publish"),
                    ("restore", "Restore"),
                ],
                db_default="publish",
                max_length=16,
            ),
        ),
        migrations.AddField(
            model_name="update",
            name="conflict_count",
            field=models.PositiveIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="update",
            name="conflicts",
            field=models.JSONField(db_default=[], default=list),
        ),
        migrations.AddField(
            model_name="update",
            name="last_logs",
            field=models.TextField(blank=True, db_default="", default=""),
        ),
        migrations.AddField(
            model_name="update",
            name="replace",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="update",
            name="sealed_variables",
            field=models.TextField(blank=True, db_default="", default=""),
        ),
        migrations.AddField(
            model_name="update",
            name="snapshot_id",
            field=models.CharField(blank=True, db_default="", default="", max_length=32),
        ),
        migrations.AddField(
            model_name="update",
            name="step",
            field=models.CharField(
                choices=[
                    ("stage", "the new files are being sent, while the app goes on"),
                    ("stop", "the app is stopping, and its files are saved if need be"),
                    ("apply", "the new revision is being made"),
                ],
                db_default="stage",
                default="stage",
                max_length=8,
            ),
        ),
        migrations.AddField(
            model_name="update",
            name="template",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="catalog.template",
            ),
        ),
        migrations.AddField(
            model_name="update",
            name="undo_snapshot_id",
            field=models.CharField(blank=True, db_default="", default="", max_length=32),
        ),
        migrations.AlterField(
            model_name="update",
            name="source",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="workspaces.environment",
            ),
        ),
        migrations.AlterField(
            model_name="update",
            name="source_revision",
            field=models.PositiveIntegerField(null=True),
        ),
        migrations.AlterField(
            model_name="update",
            name="state",
            field=django_fsm.FSMField(
                choices=[
                    ("copying", "Copying"),
                    ("starting", "Starting"),
                    ("done", "Done"),
                    ("failed", "Failed"),
                ],
                default="copying",
                editable=False,
                max_length=50,
            ),
        ),
        migrations.AlterField(
            model_name="update",
            name="target",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="updates",
                to="workspaces.environment",
            ),
        ),
        migrations.AddIndex(
            model_name="environment",
            index=models.Index(
                condition=models.Q(("next_snapshot_at__isnull", False)),
                fields=["next_snapshot_at"],
                name="environment_schedule",
            ),
        ),
    ]
