from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0007_lasting_pauses"),
    ]

    operations = [
        migrations.AddField(
            model_name="session",
            name="host_mask",
            field=models.CharField(blank=True, db_default="", default="", max_length=255),
        ),
    ]
