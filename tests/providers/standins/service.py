"""What the stand-ins share. Each refuses what its real service does, and else follows a script.

Their rules are written from the sources that they name, and import nothing of ours.
"""

import json
from collections.abc import Callable
from hashlib import sha256
from typing import NamedTuple

import httpx

from tests.providers.dialects import DIALECTS, SIGNATURE, Say
from tests.providers.sdk_types import Misfit


class Asked(NamedTuple):
    """One request."""

    model: str
    body: dict
    headers: dict
    host: str = ""


class Rule(NamedTuple):
    """`broken` tells whether a request breaks it. `example` makes a good request do so."""

    message: str
    source: str
    example: dict
    broken: Callable[[Asked], object]


class Rules(list):
    def add(self, message, source, **example):
        """A decorator. In an example, `model`, `headers` and `host` are not of the body."""

        def register(broken):
            self.append(Rule(message, source, example, broken))
            return broken

        return register

    def refusals(self, asked):
        return (rule.message for rule in self if rule.broken(asked))


class Service(NamedTuple):
    dialect: str
    rules: Rules
    good: Asked  # a request that breaks no rule
    sign: Callable[[Asked], str | None]  # the signature of the reply's thinking, if it thinks

    def answer(self, asked, say, number):
        if message := next(self.rules.refusals(asked), None):
            error = {"message": message, "type": "invalid_request_error"}
            return httpx.Response(400, json={"error": error})
        signature, say = self.sign(asked), say()
        body = DIALECTS[self.dialect].body(say._replace(thinking="Hmm." if signature else ""))
        body = body.replace(SIGNATURE.encode(), (signature or "").encode())
        return httpx.Response(200, content=body.replace(b'"item_', b'"item_%d_' % number))


def as_say(answer):
    return Say(answer) if isinstance(answer, str) else answer


def digest(*values):
    """Text that is also valid base64."""
    return sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def misfits(check, body):
    try:
        check(body)
    except Misfit:
        return True
    return False


def parts_of(schema):
    """A JSON Schema, and each one in it."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword in ("properties", "$defs", "definitions"):
        for part in schema.get(keyword, {}).values():
            yield from parts_of(part)
    for keyword in ("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalProperties"):
        inner = schema.get(keyword)
        for part in inner if isinstance(inner, list) else [inner]:
            yield from parts_of(part)


def is_a(schema, kind):
    return kind in (
        schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    )


def has_dangling_reference(schema):
    for part in parts_of(schema):
        target = schema
        try:
            for step in part.get("$ref", "#").split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, ValueError):
            return True
    return False


def record(**properties):
    """The schema of an object that is strict in every way."""
    fields = {"properties": properties, "required": list(properties)}
    return {"type": "object", **fields, "additionalProperties": False}
