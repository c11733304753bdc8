"""A fixture with an object of each model that the console shows."""

from datetime import timedelta

import pytest
from django.apps import apps
from django.contrib import admin
from django.contrib.auth.models import Group
from django.utils import timezone

from billing import example_prices, months
from billing.models import BillingInterval, Spend, Usage
from billing.payments.models import Charge
from environments.nodes.models import Node
from environments.snapshots.models import Snapshot
from projects.models import ApiKey, Organization, Project

admin.autodiscover()

SECRET = "zebra"
MARKUP = f"<b>{SECRET}</b>"


@pytest.fixture
def samples(organization, staff, api):
    """Return an object of each console model, made in the first organization with SECRET in its name."""
    staff.patch(f"organizations/{organization.pk}", json={"name": MARKUP})
    project = api.create("projects", name=MARKUP)["id"]
    api.create("webhooks", url=f"http://127.0.0.1:1/{SECRET}", description=MARKUP)
    api.create("members", email=f"{SECRET}@example.com"), api.create("keys", name=MARKUP)
    staff.create("credits", organization=organization.pk, amount="1", reason=MARKUP)
    template = api.template(name=SECRET, pool_size=1)
    api.create("launch-links", template=SECRET, project=project)
    staff.create("sign-in-rules", organization=organization.pk, group=MARKUP)
    place = {"template": SECRET, "project": project}
    api.environment(name=MARKUP, **place), api.instance(team=MARKUP, **place), api.volume(name=MARKUP)
    (session := api.session(metadata={"a": MARKUP}, **place)).start(MARKUP)
    owned = {"organization": organization, "project_id": project, "template_id": template["id"]}
    for made in (
        Snapshot(name=MARKUP, tier=1, source_id=session.id, **owned),
        Charge(invoice=organization.invoices.get(), payment_intent=MARKUP),
        Node(name=MARKUP, cpu=1, memory_mib=1),
    ):
        made.save_new(reason=MARKUP, actor="test")
    month = months.start_of(timezone.now())
    Spend.objects.create(owner=project, month=month, amount=7)
    used = {"organization": organization, "project_id": project, "size_bytes": 0, "meter": "tier1.session_s"}
    used |= {"started_at": month, "ended_at": month + timedelta(seconds=7)}
    interval, draft = BillingInterval.objects.create(**used), organization.invoices.get()
    Usage.objects.create(interval=interval, invoice=draft, quantity=7, unit_price=1, **used)
    Project.objects.filter(pk=project).update(state="disabled", reason=MARKUP)
    Group.objects.create(name=MARKUP), example_prices.add_example_prices()
    filters = {ApiKey: {"name": MARKUP}, Project: {"pk": project}, Organization: {"pk": organization.pk}}
    filters[apps.get_model("webhooks.Event")] = {"project": project}
    return {model: model.objects.filter(**filters.get(model, {}))[0] for model in admin.site._registry}
