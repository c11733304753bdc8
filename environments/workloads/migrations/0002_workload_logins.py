import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("control", "0001_initial"),
        ("projects", "0002_people_and_quotas"),
        ("sessions", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        # A link lasts for a minute, and those of the old form cannot be followed any more.
        migrations.RunSQL("TRUNCATE control_loginlink", "TRUNCATE control_loginlink"),
        migrations.RemoveField(
            model_name="loginlink",
            name="actor",
        ),
        migrations.RemoveField(
            model_name="loginlink",
            name="workload_id",
        ),
        migrations.AddField(
            model_name="loginlink",
            name="remaining",
            field=models.JSONField(),
        ),
        migrations.CreateModel(
            name="WorkloadLogin",
            fields=[
                (
                    "id",
                    models.CharField(
                        db_collation="C", editable=False, max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                ("workload_id", models.CharField(db_collation="C", max_length=32)),
                ("password_digest", models.CharField(blank=True, max_length=64)),
                ("expires_at", models.DateTimeField(db_index=True)),
                (
                    "key",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="projects.apikey",
                    ),
                ),
                (
                    "session",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="sessions.session",
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.AddField(
            model_name="loginlink",
            name="login",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="+", to="control.workloadlogin"
            ),
        ),
    ]
