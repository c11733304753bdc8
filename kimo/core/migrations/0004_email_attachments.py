from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0003_cache"),
    ]

    operations = [
        migrations.AddField(
            model_name="email",
            name="attached_id",
            field=models.CharField(blank=True, db_default="", default="", max_length=32),
        ),
    ]
