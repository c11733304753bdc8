import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("webhooks", "0003_plainer_names"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddField(
            model_name="event",
            name="is_audit",
            field=models.BooleanField(db_default=False, default=False, verbose_name="audit"),
        ),
        migrations.AddField(
            model_name="event",
            name="workload_id",
            field=models.CharField(blank=True, db_collation="C", db_default="", default="", max_length=32),
        ),
        migrations.AddField(
            model_name="webhook",
            name="user",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.SET_NULL,
                related_name="+",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
    ]
