from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("catalog", "0002_keep_user_1000"),
    ]

    operations = [
        migrations.AddField(
            model_name="template",
            name="found_volumes",
            field=models.JSONField(db_default={}, default=dict),
        ),
    ]
