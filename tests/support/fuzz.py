"""Generates requests from the OpenAPI document with Schemathesis, and validates each response."""

import random
from collections import defaultdict

import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.core.failures import FailureGroup
from schemathesis.specs.openapi import checks

from tests.support.tenant import REFERENCES

CHECKS = [checks.status_code_conformance, checks.content_type_conformance, checks.response_schema_conformance]
# The keys are a route's last segment. These fixed commands keep generated text from reaching a shell.
COMMANDS = {"runs": ["true"], "terminals": ["cat"]}
# These operations run last, because they can disable what the others need.
RUN_LAST = ("PATCH /api/v1/organizations", "POST /api/v1/nodes")


class Fuzzer:
    def __init__(self, tenant, *, seed, examples):
        self.tenant, self.seed, self.examples = tenant, seed, examples
        self.statuses, self.faults = defaultdict(list), {}

    def run(self):
        config = schemathesis.Config.from_dict({"generation": {"with-security-parameters": False}})
        schema = schemathesis.openapi.from_dict(self.tenant.api.read("schema"), config=config)
        operations = [each.ok() for each in schema.get_all_operations()]
        for operation in sorted(operations, key=lambda each: each.label.startswith(RUN_LAST)):
            self.fuzz_operation(operation)

    def fuzz_operation(self, operation):
        """Send one valid request, so that a successful response is validated too, and then generated ones."""
        self.tenant.replace_if_used(operation.path.split("/")[3])
        parts, valid = self.tenant.request(operation.method.upper(), operation.path)
        rng, media_type = random.Random(f"{self.seed} {operation.label}"), next(iter(operation.body), None)
        body = {"body": valid, "media_type": media_type.media_type} if media_type else {}
        self.send(operation.Case(path_parameters=parts, **body))
        has_own_query = {each.name for each in operation.query} - {"wait", "cursor", "limit"}
        has_fields = media_type and isinstance(valid, dict)
        for mode in GenerationMode if has_own_query or has_fields else [GenerationMode.POSITIVE]:
            for case in self.generate(operation, mode):
                if mode.is_positive or rng.random() < 0.8:
                    kept = {"path"} if mode.is_positive and rng.random() < 0.5 else set()
                    case.path_parameters |= {name: parts[name] for name in parts.keys() - kept}
                case.query = self.mix({}, case.query, rng)
                if isinstance(case.body, dict) and isinstance(valid, dict):
                    case.body = self.mix(valid, case.body, rng)
                if case.path_parameters != parts or "terminal" in parts or case.path.endswith("/logs"):
                    case.query.pop("follow", None)  # A followed stream might never end.
                self.pin_command(case)
                self.send(case)

    def generate(self, operation, mode):
        """Return generated cases. All are made before any is sent, so none depends on a response."""
        cases = []
        options = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}

        @seed(f"{self.seed} {operation.label}")
        @settings(max_examples=self.examples + 1, phases=[Phase.generate], **options)
        @given(operation.as_strategy(generation_mode=mode))
        def collect(case):
            cases.append(case)

        collect()
        return cases[1:]  # The first is always the emptiest.

    def mix(self, valid, generated, rng):
        """Return generated fields, mixed with valid ones and with the ids of real objects.

        One invalid field hides the effect of the others, so often only one generated field is kept.
        """
        if generated and rng.random() < 0.6:
            generated = valid | dict([rng.choice(sorted(generated.items()))])
        for name in sorted(REFERENCES.keys() & generated.keys()):
            if isinstance(generated[name], str) and (name == "template" or rng.random() < 0.8):
                generated[name] = self.tenant[REFERENCES[name]]
        return generated

    def pin_command(self, case):
        """Replace a generated command with a harmless one.

        A generated template never runs either, since `mix` lets no request name one.
        """
        if case.method == "POST" and (command := COMMANDS.get(case.path.rpartition("/")[2])):
            case.body = (case.body if isinstance(case.body, dict) else {}) | {"command": command}

    def send(self, case):
        api = self.tenant.api
        sent = requests.Request(**case.as_transport_kwargs(base_url=api.origin)).prepare()
        headers = {name: value.encode("latin-1") for name, value in sent.headers.items()}
        response = api.request(sent.method, sent.url, headers=headers, content=sent.body)
        self.statuses[case.operation.label].append(response.status_code)
        try:
            assert response.status_code < 500 or "Retry-After" in response.headers, response.text
            case.validate_response(response, checks=CHECKS)
        except (AssertionError, FailureGroup) as fault:
            description = f"{sent.url} {sent.body!r:.500}: {getattr(fault, 'message', fault)}"
            self.faults.setdefault((case.operation.label, response.status_code), description)
