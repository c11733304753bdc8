from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0006_freeze_problem"),
    ]

    operations = [
        migrations.AddField(
            model_name="session",
            name="auto_resume_s",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="session",
            name="egress",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="session",
            name="has_paused_capture",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="session",
            name="on_timeout",
            field=models.CharField(
                choices=[
                    ("end", "It ends"),
                    ("pause", "It is paused"),
                    ("sleep", "It is paused, and keeps only its files"),
                ],
                db_default="end",
                default="end",
                max_length=8,
            ),
        ),
        migrations.AddField(
            model_name="session",
            name="paused_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="session",
            name="paused_retention_s",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="session",
            name="token_key_ids",
            field=models.JSONField(db_default=[], default=list),
        ),
        migrations.AddField(
            model_name="session",
            name="volume_mounts",
            field=models.JSONField(db_default={}, default=dict),
        ),
        migrations.AlterField(
            model_name="session",
            name="state_reason",
            field=models.CharField(
                blank=True,
                choices=[
                    ("client_delete", "Client Delete"),
                    ("idle_timeout", "Idle Timeout"),
                    ("max_lifetime", "Max Lifetime"),
                    ("host_failure", "Host Failure"),
                    ("host_maintenance", "Host Maintenance"),
                    ("oom", "Oom"),
                    ("guest_panic", "Guest Panic"),
                    ("policy_violation", "Policy Violation"),
                    ("spend_cap", "Spend Cap"),
                    ("quota_exceeded", "Quota Exceeded"),
                    ("provision_timeout", "Provision Timeout"),
                    ("capacity_unavailable", "Capacity Unavailable"),
                    ("operator_terminated", "Operator Terminated"),
                    ("paused", "Paused"),
                ],
                max_length=32,
            ),
        ),
    ]
