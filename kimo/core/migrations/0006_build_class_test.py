from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0005_cluster_tests"),
    ]

    operations = [
        migrations.AddField(
            model_name="clustertest",
            name="runtime_class",
            field=models.TextField(blank=True, db_default="", default=""),
        ),
        migrations.AlterField(
            model_name="clustertest",
            name="name",
            field=models.CharField(
                choices=[
                    ("policies", "Policies"),
                    ("users", "Users"),
                    ("claim", "Claim"),
                    ("builds", "Builds"),
                ],
                db_collation="C",
                max_length=32,
                primary_key=True,
                serialize=False,
            ),
        ),
    ]
