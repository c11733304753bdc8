"""Renames in Python only. The tables, columns and indexes stay as they are."""

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("billing", "0002_closed_books"),
        ("projects", "0001_initial"),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RenameModel(
                    old_name="Stretch",
                    new_name="BillingInterval",
                ),
                migrations.RemoveIndex(
                    model_name="usage",
                    name="usage_by_subject",
                ),
                migrations.AlterField(
                    model_name="spend",
                    name="told_of",
                    field=models.DecimalField(
                        db_column="told_of", decimal_places=12, max_digits=24, null=True
                    ),
                ),
                migrations.RenameField(
                    model_name="spend",
                    old_name="told_of",
                    new_name="notified_cap",
                ),
                migrations.AlterField(
                    model_name="usage",
                    name="stretch",
                    field=models.ForeignKey(
                        db_column="stretch_id",
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="billing.billinginterval",
                    ),
                ),
                migrations.RenameField(
                    model_name="usage",
                    old_name="stretch",
                    new_name="interval",
                ),
                migrations.AddIndex(
                    model_name="usage",
                    index=models.Index(fields=["subject", "interval"], name="usage_by_subject"),
                ),
                migrations.AlterModelTable(
                    name="billinginterval",
                    table="billing_stretch",
                ),
            ]
        )
    ]
