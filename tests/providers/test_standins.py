"""The stand-ins themselves: each rule can fail, and none refuses what a real service took."""

import pytest

from tests.providers.standins import anthropic_api, gemini_api, openai_api
from tests.providers.standins.hosted import SERVICES
from tests.providers.standins.service import Asked
from tests.providers.test_recordings import CASES
from tests.support import shared

BY_PROTOCOL = {service.dialect: service for service in SERVICES.values()}
RULES = {
    f"{name}-{rule.broken.__name__}": (service, rule)
    for name, service in BY_PROTOCOL.items()
    for rule in service.rules
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_refuses_its_example(name):
    service, rule = RULES[name]
    assert list(service.rules.refusals(service.good)) == []
    fields = dict(rule.example)
    asked = service.good._replace(**{key: fields.pop(key) for key in fields.keys() & Asked._fields})
    asked = asked._replace(body=asked.body | fields)
    assert next(service.rules.refusals(asked), None) == rule.message and rule.source


KNOWN = {
    "openai-chat": openai_api.MODELS,
    "openai-responses": openai_api.MODELS,
    "anthropic": anthropic_api.MODELS,
    "gemini": gemini_api.MODELS,
}
# A stand-in knows only its own signatures, and the recordings use betas and other spellings.
NOT_COMPARED = ("types", "of_another_model", "stale_thinking")


def test_no_rule_refuses_a_request_that_the_real_service_took():
    shared("wire")
    compared, refused = 0, []
    for name, case in CASES.items():
        body = case["request"]
        model = body.get("model") or case["url_path"].rpartition("/")[2].partition(":")[0]
        is_stored = body.keys() & {"previous_response_id", "conversation"}
        if model in KNOWN[case["protocol"]] and case["status"] == 200 and not is_stored:
            compared += 1
            refused += [
                (name, rule.message)
                for rule in BY_PROTOCOL[case["protocol"]].rules
                if not rule.broken.__name__.endswith(NOT_COMPARED)
                and rule.broken(Asked(model, body, {}))
            ]
    assert refused == [] and compared > 60
