from rest_framework import serializers

from environments.catalog.fields import EgressField
from environments.runtime.egress_filter.refusals import RefusalReason
from kimo.core.api.fields import Input, OrNullField

HELP = "What it may reach, within its template's `egress`. Null means all of that."


class EgressInput(Input):
    egress = EgressField(allow_null=True, help_text=HELP)


class EgressRefusalSerializer(serializers.Serializer):
    name = OrNullField(help_text="The host name, if the connection gave one.")
    port = serializers.IntegerField(help_text="53 for a DNS query.")
    reason = serializers.CharField(help_text=f"One of {', '.join(RefusalReason)}.")
    count = serializers.IntegerField()
    first_at = serializers.DateTimeField()
    last_at = serializers.DateTimeField()
