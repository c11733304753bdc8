from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("catalog", "0002_keep_user_1000"),
        ("challenges", "0001_initial"),
        ("projects", "0002_people_and_quotas"),
    ]

    operations = [
        migrations.AddIndex(
            model_name="instance",
            index=models.Index(
                condition=models.Q(
                    ("state__in", ("Pending", "Creating", "Running", "Unhealthy", "Expiring"))
                ),
                fields=["organization"],
                name="instance_live",
            ),
        ),
    ]
