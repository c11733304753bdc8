from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("webhooks", "0001_initial")]

    operations = [
        migrations.AddField("webhook", "lease", models.PositiveIntegerField(db_default=0, default=0))
    ]
