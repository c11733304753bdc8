from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("catalog", "0002_keep_user_1000"),
        ("projects", "0001_initial"),
        ("snapshots", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="snapshot",
            name="manifest_id",
            field=models.CharField(blank=True, db_default="", default="", max_length=32),
        ),
        migrations.AddField(
            model_name="snapshot",
            name="delivered_snapshot_id",
            field=models.CharField(blank=True, db_default="", default="", max_length=32),
        ),
        migrations.AddField(
            model_name="snapshot",
            name="kept_for",
            field=models.CharField(
                choices=[
                    ("owner", "Owner"),
                    ("schedule", "Schedule"),
                    ("name", "Name"),
                    ("rollback", "Rollback"),
                    ("recovery", "Recovery"),
                ],
                db_default="owner",
                default="owner",
                max_length=16,
            ),
        ),
        migrations.AddField(
            model_name="snapshot",
            name="origin",
            field=models.CharField(
                choices=[
                    ("pod", "its source's running pod"),
                    ("store", "a helper pod, once its source has no other"),
                    ("pod_or_store", "whichever of those there is"),
                    ("archive", "its template's archive"),
                ],
                db_default="pod",
                default="pod",
                max_length=16,
            ),
        ),
        migrations.AddField(
            model_name="snapshot",
            name="target_id",
            field=models.CharField(blank=True, db_collation="C", db_default="", default="", max_length=32),
        ),
        migrations.AddField(
            model_name="snapshot",
            name="trigger",
            field=models.CharField(
                choices=[
                    ("request", "Request"),
                    ("schedule", "Schedule"),
                    ("final", "Final"),
                    ("publish", "Publish"),
                    ("update", "Update"),
                    ("template", "Template"),
                ],
                db_default="request",
                default="request",
                max_length=16,
            ),
        ),
        migrations.AlterField(
            model_name="snapshot",
            name="format",
            field=models.PositiveSmallIntegerField(default=2),
        ),
        migrations.AddIndex(
            model_name="snapshot",
            index=models.Index(
                condition=models.Q(("kept_for__in", ("name", "rollback"))),
                fields=["target_id"],
                name="snapshot_by_target",
            ),
        ),
        migrations.AddIndex(
            model_name="snapshot",
            index=models.Index(
                condition=models.Q(("state", "creating")),
                fields=["organization", "created_at"],
                name="snapshot_queue",
            ),
        ),
    ]
