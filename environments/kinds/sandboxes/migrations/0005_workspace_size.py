from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("catalog", "0002_keep_user_1000"),
        ("projects", "0002_people_and_quotas"),
        ("sandboxes", "0004_plainer_names"),
        ("volumes", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="session",
            name="workspace_bytes",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(
                    (
                        "state__in",
                        ("pending", "provisioning", "running", "paused", "snapshotting", "stopping"),
                    )
                ),
                fields=["organization"],
                name="session_live",
            ),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("workspace", "stored")), fields=["organization"], name="session_stored"
            ),
        ),
    ]
