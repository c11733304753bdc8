import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("catalog", "0002_keep_user_1000"),
        ("projects", "0002_people_and_quotas"),
        ("workspaces", "0004_replaced_secrets"),
    ]

    operations = [
        migrations.CreateModel(
            name="LaunchLink",
            fields=[
                (
                    "id",
                    models.CharField(
                        db_collation="C", editable=False, max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                ("template_name", models.CharField(max_length=40, verbose_name="template")),
                ("agent_ttl_s", models.FloatField(default=900.0)),
                ("app_ttl_s", models.FloatField(default=900.0)),
            ],
        ),
        migrations.AddField(
            model_name="environment",
            name="ownership",
            field=models.OneToOneField(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="projects.ownership",
            ),
        ),
        migrations.AddField(
            model_name="environment",
            name="workspace_bytes",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="environment",
            name="workspace_bytes_at_start",
            field=models.BigIntegerField(null=True),  # Not known for the rows that exist.
        ),
        migrations.AlterField(
            model_name="environment",
            name="workspace_bytes_at_start",
            field=models.BigIntegerField(default=0, null=True),
        ),
        migrations.AddConstraint(
            model_name="environment",
            constraint=models.CheckConstraint(
                condition=models.Q(("public", False), ("ownership", None), _connector="OR"),
                name="personal_is_private",
            ),
        ),
        migrations.AddField(
            model_name="launchlink",
            name="organization",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="projects.organization",
            ),
        ),
        migrations.AddField(
            model_name="launchlink",
            name="project",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="projects.project",
            ),
        ),
        migrations.AddIndex(
            model_name="launchlink",
            index=models.Index(fields=["organization", "-created_at", "-id"], name="launch_link_by_org"),
        ),
    ]
