from django.db import migrations, models

FILL = "UPDATE workspaces_environment SET problem = reason WHERE state = 'failed'"


class Migration(migrations.Migration):
    dependencies = [
        ("catalog", "0002_keep_user_1000"),
        ("projects", "0002_people_and_quotas"),
        ("workspaces", "0005_owners_and_launch_links"),
    ]

    operations = [
        migrations.AddField(
            model_name="environment",
            name="problem",
            field=models.TextField(blank=True, db_default="", default=""),
        ),
        migrations.AddIndex(
            model_name="environment",
            index=models.Index(
                condition=models.Q(("problem", ""), _negated=True),
                fields=["organization", "-created_at", "-id"],
                name="environment_problem",
            ),
        ),
        migrations.RunSQL(FILL, migrations.RunSQL.noop),
    ]
