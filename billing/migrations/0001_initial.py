import django.db.models.deletion
import django.db.models.expressions
import django.utils.timezone
import django_fsm
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("projects", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Price",
            fields=[
                (
                    "id",
                    models.CharField(
                        db_collation="C", editable=False, max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                ("meter", models.CharField(max_length=32)),
                ("unit_price", models.DecimalField(decimal_places=12, max_digits=24)),
                ("starts_at", models.DateTimeField()),
                ("set_by", models.TextField()),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("meter", "starts_at"), name="one_price"),
                    models.CheckConstraint(
                        condition=models.Q(("unit_price__gte", 0)), name="price_is_not_negative"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Invoice",
            fields=[
                (
                    "id",
                    models.CharField(
                        db_collation="C", editable=False, max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                ("reason", models.TextField(blank=True, editable=False)),
                ("changed_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                (
                    "organization",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="invoices",
                        to="projects.organization",
                    ),
                ),
                (
                    "state",
                    django_fsm.FSMField(
                        choices=[
                            ("draft", "Draft"),
                            ("finalized", "Finalized"),
                            ("past_due", "Past Due"),
                            ("paid", "Paid"),
                            ("void", "Void"),
                        ],
                        default="draft",
                        editable=False,
                        max_length=50,
                    ),
                ),
                ("period_start", models.DateTimeField()),
                ("period_end", models.DateTimeField()),
                ("due_at", models.DateTimeField(null=True)),
                ("number", models.PositiveIntegerField(null=True, unique=True)),
                ("finalized_at", models.DateTimeField(null=True)),
                ("pay_by", models.DateTimeField(null=True)),
                ("currency", models.CharField(blank=True, max_length=3)),
                ("seller", models.TextField(blank=True)),
                ("customer_name", models.TextField(blank=True)),
                ("customer_details", models.TextField(blank=True)),
                ("project_names", models.JSONField(default=dict)),
                ("subtotal", models.DecimalField(decimal_places=2, default=0, max_digits=40)),
                ("credits", models.DecimalField(decimal_places=2, default=0, max_digits=40)),
                ("total", models.DecimalField(decimal_places=2, default=0, max_digits=40)),
            ],
            options={
                "permissions": [("void_invoice", "Can void invoice")],
                "indexes": [
                    models.Index(
                        condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="invoice_due"
                    )
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("organization", "period_start"), name="one_invoice"),
                    models.CheckConstraint(
                        condition=models.Q(
                            models.Q(("number", None), ("state", "draft")),
                            models.Q(models.Q(("state", "draft"), _negated=True), ("number__isnull", False)),
                            _connector="OR",
                        ),
                        name="numbered_once_closed",
                    ),
                    models.CheckConstraint(
                        condition=models.Q(
                            ("credits__gte", 0),
                            (
                                "total",
                                django.db.models.expressions.CombinedExpression(
                                    models.F("subtotal"), "-", models.F("credits")
                                ),
                            ),
                            ("total__gte", 0),
                        ),
                        name="invoice_adds_up",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Stretch",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "organization",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="projects.organization",
                    ),
                ),
                (
                    "project",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="projects.project",
                    ),
                ),
                ("subject", models.CharField(db_collation="C", max_length=32)),
                ("name", models.TextField()),
                ("meter", models.CharField(max_length=32)),
                ("size_bytes", models.BigIntegerField()),
                ("generation", models.PositiveIntegerField(null=True)),
                ("started_at", models.DateTimeField()),
                ("ends_by", models.DateTimeField(null=True)),
                ("ended_at", models.DateTimeField(null=True)),
                ("due_at", models.DateTimeField(null=True)),
            ],
            options={
                "indexes": [
                    models.Index(fields=["subject", "ended_at"], name="stretch_by_subject"),
                    models.Index(
                        condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="stretch_due"
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("ended_at", None)), fields=("subject",), name="one_open_stretch"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Spend",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("owner", models.CharField(db_collation="C", max_length=32)),
                ("month", models.DateTimeField()),
                ("amount", models.DecimalField(decimal_places=30, default=0, max_digits=70)),
                ("told_of", models.DecimalField(decimal_places=12, max_digits=24, null=True)),
                ("notices_sent", models.PositiveSmallIntegerField(default=0)),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("owner", "month"), name="one_spend")],
            },
        ),
        migrations.CreateModel(
            name="Line",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "invoice",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="lines",
                        to="billing.invoice",
                    ),
                ),
                ("meter", models.CharField(max_length=32)),
                ("unit_price", models.DecimalField(decimal_places=12, max_digits=24)),
                ("quantity", models.DecimalField(decimal_places=18, max_digits=40)),
                ("amount", models.DecimalField(decimal_places=2, max_digits=40)),
            ],
            options={
                "ordering": ["id"],
            },
        ),
        migrations.CreateModel(
            name="Credit",
            fields=[
                (
                    "id",
                    models.CharField(
                        db_collation="C", editable=False, max_length=32, primary_key=True, serialize=False
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                (
                    "organization",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="credits",
                        to="projects.organization",
                    ),
                ),
                ("amount", models.DecimalField(decimal_places=2, max_digits=40)),
                ("reason", models.TextField()),
                ("actor", models.TextField()),
                (
                    "invoice",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="billing.invoice",
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Usage",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "stretch",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="billing.stretch",
                    ),
                ),
                (
                    "invoice",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="usage",
                        to="billing.invoice",
                    ),
                ),
                (
                    "organization",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="projects.organization",
                    ),
                ),
                (
                    "project",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="projects.project",
                    ),
                ),
                ("subject", models.CharField(db_collation="C", max_length=32)),
                ("name", models.TextField()),
                ("node", models.TextField(blank=True)),
                ("meter", models.CharField(max_length=32)),
                ("size_bytes", models.BigIntegerField()),
                ("started_at", models.DateTimeField()),
                ("ended_at", models.DateTimeField()),
                ("quantity", models.DecimalField(decimal_places=18, max_digits=40)),
                ("unit_price", models.DecimalField(decimal_places=12, max_digits=24)),
            ],
            options={
                "verbose_name_plural": "usage",
                "indexes": [
                    models.Index(fields=["invoice", "id"], name="usage_by_invoice"),
                    models.Index(fields=["subject", "stretch"], name="usage_by_subject"),
                    models.Index(fields=["organization", "started_at"], name="usage_by_org"),
                ],
            },
        ),
    ]
