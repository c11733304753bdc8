"""Schemathesis writes requests from the OpenAPI document, and holds each answer against it."""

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
# By a route's last word. No generated text may reach a shell.
COMMANDS = {"runs": ["true"], "terminals": ["cat"]}
# These can stop all that the others need.
LAST = ("PATCH /api/v1/organizations", "POST /api/v1/nodes")


class Fuzzer:
    def __init__(self, tenant, *, seed, examples):
        self.tenant, self.seed, self.examples = tenant, seed, examples
        self.statuses, self.faults = defaultdict(list), {}

    def run(self):
        config = schemathesis.Config.from_dict({"generation": {"with-security-parameters": False}})
        schema = schemathesis.openapi.from_dict(self.tenant.api.read("schema"), config=config)
        operations = [each.ok() for each in schema.get_all_operations()]
        for operation in sorted(operations, key=lambda each: each.label.startswith(LAST)):
            self.try_out(operation)

    def try_out(self, operation):
        """First a valid request, so that an answer which is no refusal gets checked too."""
        self.tenant.replace_if_used(operation.path.split("/")[3])
        parts, valid = self.tenant.request(operation.method.upper(), operation.path)
        dice, media_type = random.Random(f"{self.seed} {operation.label}"), next(iter(operation.body), None)
        body = {"body": valid, "media_type": media_type.media_type} if media_type else {}
        self.send(operation.Case(path_parameters=parts, **body))
        has_own_query = {each.name for each in operation.query} - {"wait", "cursor", "limit"}
        has_fields = media_type and isinstance(valid, dict)
        for mode in GenerationMode if has_own_query or has_fields else [GenerationMode.POSITIVE]:
            for case in self.generate(operation, mode):
                if mode.is_positive or dice.random() < 0.8:
                    kept = {"path"} if mode.is_positive and dice.random() < 0.5 else set()
                    case.path_parameters |= {name: parts[name] for name in parts.keys() - kept}
                case.query = self.mix({}, case.query, dice)
                if isinstance(case.body, dict) and isinstance(valid, dict):
                    case.body = self.mix(valid, case.body, dice)
                if case.path_parameters != parts or "terminal" in parts or case.path.endswith("/logs"):
                    case.query.pop("follow", None)  # It might never end.
                self.pin(case)
                self.send(case)

    def generate(self, operation, mode):
        """All before any is sent, so that they do not depend on what Kimo answers."""
        cases = []
        options = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}

        @seed(f"{self.seed} {operation.label}")
        @settings(max_examples=self.examples + 1, phases=[Phase.generate], **options)
        @given(operation.as_strategy(generation_mode=mode))
        def collect(case):
            cases.append(case)

        collect()
        return cases[1:]  # The first is always the emptiest.

    def mix(self, valid, generated, dice):
        """One wrong field hides what the others would do, so often only one is kept."""
        if generated and dice.random() < 0.6:
            generated = valid | dict([dice.choice(sorted(generated.items()))])
        for name in sorted(REFERENCES.keys() & generated.keys()):
            if isinstance(generated[name], str) and (name == "template" or dice.random() < 0.8):
                generated[name] = self.tenant[REFERENCES[name]]
        return generated

    def pin(self, case):
        """A generated template never runs either, since `mix` lets no request name one."""
        if case.method == "POST" and (command := COMMANDS.get(case.path.rpartition("/")[2])):
            case.body = (case.body if isinstance(case.body, dict) else {}) | {"command": command}

    def send(self, case):
        api = self.tenant.api
        sent = requests.Request(**case.as_transport_kwargs(base_url=api.origin)).prepare()
        headers = {name: value.encode("latin-1") for name, value in sent.headers.items()}
        answer = api.request(sent.method, sent.url, headers=headers, content=sent.body)
        self.statuses[case.operation.label].append(answer.status_code)
        try:
            assert answer.status_code < 500 or "Retry-After" in answer.headers, answer.text
            case.validate_response(answer, checks=CHECKS)
        except (AssertionError, FailureGroup) as fault:
            told = f"{sent.url} {sent.body!r:.500}: {getattr(fault, 'message', fault)}"
            self.faults.setdefault((case.operation.label, answer.status_code), told)
