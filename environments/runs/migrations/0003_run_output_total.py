import django.db.models.deletion
from django.db import migrations, models

ADD_UP_OUTPUT = """
INSERT INTO runs_runoutputtotal (project_id, size_bytes)
SELECT project_id, sum(stdout_bytes + stderr_bytes) FROM runs_run
WHERE state NOT IN ('queued', 'running') GROUP BY project_id;
"""


class Migration(migrations.Migration):
    dependencies = [
        ("projects", "0002_people_and_quotas"),
        ("runs", "0002_plainer_names"),
    ]

    operations = [
        migrations.CreateModel(
            name="RunOutputTotal",
            fields=[
                (
                    "project",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="projects.project",
                    ),
                ),
                ("size_bytes", models.BigIntegerField()),
            ],
        ),
        migrations.RunSQL(ADD_UP_OUTPUT, migrations.RunSQL.noop),
    ]
