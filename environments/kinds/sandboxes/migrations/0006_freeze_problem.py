from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0005_workspace_size"),
    ]

    operations = [
        migrations.AddField(
            model_name="session",
            name="freeze_problem",
            field=models.TextField(blank=True, db_default="", default=""),
        ),
    ]
