from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("nodes", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="node",
            name="meter_problem",
            field=models.TextField(blank=True, db_default="", default=""),
        ),
    ]
