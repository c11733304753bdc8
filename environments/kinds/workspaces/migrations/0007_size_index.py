from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("catalog", "0002_keep_user_1000"),
        ("projects", "0002_people_and_quotas"),
        ("workspaces", "0006_problem"),
    ]

    operations = [
        migrations.AddIndex(
            model_name="environment",
            index=models.Index(
                condition=models.Q(("state", "deleted"), _negated=True),
                fields=["workspace_bytes"],
                name="environment_by_size",
            ),
        ),
    ]
