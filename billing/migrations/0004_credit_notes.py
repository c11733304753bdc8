import django.db.models.deletion
import django.utils.timezone
import django_fsm
from django.db import migrations, models

GUARDS = """
CREATE OR REPLACE TRIGGER closed_is_unchanged BEFORE UPDATE ON billing_invoice FOR EACH ROW
WHEN (OLD.state <> 'draft' AND (
    to_jsonb(NEW) - '{state, reason, changed_at, due_at}'::text[]
        <> to_jsonb(OLD) - '{state, reason, changed_at, due_at}'::text[]
    OR (OLD.state, OLD.reason, OLD.changed_at) <> (NEW.state, NEW.reason, NEW.changed_at)
    AND (OLD.state, NEW.state) NOT IN (
        ('finalized', 'paid'), ('finalized', 'past_due'), ('finalized', 'void'),
        ('past_due', 'paid'), ('past_due', 'written_off')
    )
))
EXECUTE FUNCTION billing_refuse('A closed invoice cannot be changed.');

CREATE TRIGGER only_added_to BEFORE UPDATE OR DELETE ON billing_creditnote FOR EACH ROW
EXECUTE FUNCTION billing_refuse('A credit note cannot be changed or removed.');
"""


class Migration(migrations.Migration):
    dependencies = [
        ("billing", "0003_plainer_names"),
        ("projects", "0002_people_and_quotas"),
    ]

    operations = [
        migrations.CreateModel(
            name="CreditNote",
            fields=[
                (
                    "id",
                    models.CharField(
                        db_collation="C", editable=False, max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                ("number", models.PositiveIntegerField(unique=True)),
                ("amount", models.DecimalField(decimal_places=2, max_digits=40)),
                ("reason", models.TextField()),
                ("actor", models.TextField()),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.AddField(
            model_name="invoice",
            name="charge_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AlterField(
            model_name="invoice",
            name="state",
            field=django_fsm.FSMField(
                choices=[
                    ("draft", "Draft"),
                    ("finalized", "Finalized"),
                    ("past_due", "Past Due"),
                    ("paid", "Paid"),
                    ("void", "Void"),
                    ("written_off", "Written Off"),
                ],
                default="draft",
                editable=False,
                max_length=50,
            ),
        ),
        migrations.AddIndex(
            model_name="invoice",
            index=models.Index(condition=models.Q(("state", "void")), fields=["id"], name="invoice_void"),
        ),
        migrations.AddField(
            model_name="creditnote",
            name="invoice",
            field=models.OneToOneField(
                on_delete=django.db.models.deletion.PROTECT, related_name="credit_note", to="billing.invoice"
            ),
        ),
        migrations.RunSQL([GUARDS], migrations.RunSQL.noop),
    ]
