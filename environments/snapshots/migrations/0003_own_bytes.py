from django.db import migrations, models

ADD_UP_BLOCKS = """
UPDATE snapshots_snapshot SET own_bytes = paid.size FROM (
    SELECT payer_id, sum(stored_bytes) AS size FROM snapshots_block
    WHERE state IN ('stored', 'damaged') GROUP BY payer_id
) AS paid WHERE paid.payer_id = id;
SET CONSTRAINTS ALL IMMEDIATE;
"""


class Migration(migrations.Migration):
    dependencies = [
        ("catalog", "0002_keep_user_1000"),
        ("projects", "0002_people_and_quotas"),
        ("snapshots", "0002_environment_snapshots"),
    ]

    operations = [
        migrations.AddField(
            model_name="snapshot",
            name="own_bytes",
            field=models.BigIntegerField(db_default=0, default=0),
        ),
        migrations.AddIndex(
            model_name="snapshot",
            index=models.Index(
                condition=models.Q(("state__in", ("ready", "deleting"))),
                fields=["organization"],
                name="snapshot_stored",
            ),
        ),
        migrations.RunSQL(ADD_UP_BLOCKS, migrations.RunSQL.noop),
    ]
