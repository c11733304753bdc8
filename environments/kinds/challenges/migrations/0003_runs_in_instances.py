from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("challenges", "0002_quota_index")]

    operations = [
        migrations.AddField(model_name="instance", name="guest_contact", field=models.JSONField(null=True)),
        migrations.AddField(
            model_name="instance", name="guest_wanted_since", field=models.DateTimeField(null=True)
        ),
        migrations.AddField(
            model_name="instance",
            name="guest_problem",
            field=models.TextField(blank=True, db_default="", default=""),
        ),
        migrations.AddField(
            model_name="instance", name="files_wanted_until", field=models.DateTimeField(null=True)
        ),
        migrations.AddField(model_name="instance", name="files_contact", field=models.JSONField(null=True)),
        migrations.AddField(
            model_name="instance", name="workspace_bytes", field=models.BigIntegerField(null=True)
        ),
    ]
