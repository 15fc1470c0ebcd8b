"""The JSON Schema keywords that jsonschema gets wrong, or too slowly, for what a model writes."""

import datetime
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fractions import Fraction
from functools import cache, lru_cache, partial
from itertools import chain
from typing import Any

import msgspec

END_OF_TEXT = re.compile(r"(\\.|\[(?:\\.|[^\]\\])*\])|\$")  # a `$` that is not escaped or in a set

NULL_FOR_OPTIONAL = "null for an optional property"  # in place of a keyword, in such an error

_verdicts: ContextVar[dict[object, tuple[Any, list[Any]]]] = ContextVar("covo_fsm_verdicts")


@contextmanager
def remembering() -> Iterator[None]:
    """Within this block, `verdict` remembers. The data must not change meanwhile."""
    token = _verdicts.set(_verdicts.get({}))
    try:
        yield
    finally:
        _verdicts.reset(token)


def verdict(judge: object, data: Any) -> list[Any]:
    """A list for a judge to put its verdict on this data in, which is empty the first time.

    Each member of a recursive union walks the same children: 2 ** depth walks without this.
    """
    if not isinstance(data, dict | list):
        return []
    # Holding the data keeps its id from being used again.
    return _verdicts.get().setdefault((id(judge), id(data)), (data, []))[1]


@cache
def validator_class(dialect: Any, causes: Callable[[Any], list[Any]]) -> Any:
    """A validator class with the keywords below. `causes` reduces an error to its leaves."""
    from jsonschema import ValidationError, validators

    stock = dialect.VALIDATORS

    def ref(validator: Any, target: str, data: Any, schema: Any) -> Iterator[Any]:
        if not (known := verdict(schema, data)):
            errors = list(stock["$ref"](validator, target, data, schema))
            known.append([(leaf, tuple(leaf.absolute_path)) for e in errors for leaf in causes(e)])
        for leaf, path in known[0]:
            names = ("validator", "validator_value", "instance", "schema")
            yield ValidationError(leaf.message, path=path, **{n: getattr(leaf, n) for n in names})

    def properties(validator: Any, rules: Any, data: Any, schema: Any) -> Iterable[Any]:
        if not isinstance(data, dict) or None not in data.values():
            return stock["properties"](validator, rules, data, schema)  # type: ignore[no-any-return]
        optional = rules.keys() - set(schema.get("required") or ())
        nulls = [key for key in data if data[key] is None and key in optional]
        errors = [
            ValidationError("must not be null", NULL_FOR_OPTIONAL, path=[key], instance=None)
            for key in nulls
            if any(validator.descend(None, rules[key]))
        ]
        others = {key: rule for key, rule in rules.items() if key not in nulls}
        return chain(errors, stock["properties"](validator, others, data, schema))

    def pattern_properties(validator: Any, rules: Any, data: Any, _: Any) -> Iterator[Any]:
        for pattern, rule in rules.items():
            for key in data if isinstance(data, dict) else ():
                if _matches(key, pattern):
                    yield from validator.descend(data[key], rule, path=key, schema_path=pattern)

    def additional_properties(validator: Any, rule: Any, data: Any, schema: Any) -> Any:
        if isinstance(data, dict) and (patterns := schema.get("patternProperties")):
            data = {k: v for k, v in data.items() if not any(_matches(k, p) for p in patterns)}
            schema = {"properties": schema.get("properties", {})}
        return stock["additionalProperties"](validator, rule, data, schema)

    def check(kind: str, fits: Callable[[Any, Any], bool], problem: str) -> Callable[..., Any]:
        def keyword(validator: Any, rule: Any, data: Any, _: Any) -> Iterator[Any]:
            if validator.is_type(data, kind) and not fits(data, rule):
                yield ValidationError(f"{data!r} {problem.format(rule)}")

        return keyword

    keywords = {
        "$ref": ref,
        "properties": properties,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
        "multipleOf": check("number", _is_multiple, "is not a multiple of {}"),
        "pattern": check("string", _matches, "does not match {!r}"),
        "uniqueItems": check("array", _is_unique, "has non-unique elements"),
    }
    return partial(validators.extend(dialect, keywords), format_checker=formats())  # type: ignore[no-untyped-call]


def _is_multiple(number: float, step: float) -> bool:
    """By the digits as written: in binary, 0.3 is no multiple of 0.1."""
    return Fraction(repr(number)) % Fraction(repr(step)) == 0


def _matches(text: str, pattern: str) -> bool:
    search = _searcher(pattern)
    # Only Pydantic gives us a pattern that neither engine reads, and it enforces that one itself.
    return search is None or search(text) is not None


@lru_cache(4096)
def _searcher(pattern: str) -> Callable[[str], object] | None:
    """A pattern as Python reads it, or else as ECMAScript does."""
    if not is_python_pattern(pattern):
        return _ecmascript_searcher(pattern)
    compiled = re.compile(pattern)
    if compiled.flags & re.MULTILINE:
        return compiled.search
    # Python's `$` also matches before a last newline. JSON Schema's does not.
    return re.compile(END_OF_TEXT.sub(lambda found: found[1] or r"\Z", pattern)).search


def is_python_pattern(pattern: str) -> bool:
    """Whether `re` reads a pattern."""
    try:
        re.compile(pattern)
    except re.error:
        return False
    return True


def _ecmascript_searcher(pattern: str) -> Callable[[str], object] | None:
    import regress

    with suppress(regress.RegressError):
        return regress.Regex(pattern, "u").find
    # Without the flag more is allowed, such as `[\w-.]`, but these escapes become plain letters.
    if not re.search(r"\\[pPAzZ]|\\u\{", pattern):
        with suppress(regress.RegressError):
            return regress.Regex(pattern).find
    return None


def _is_unique(items: list[Any], wanted: bool) -> bool:
    """jsonschema compares every two objects."""
    return not wanted or len(set(map(_identity, items))) == len(items)


def _identity(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_identity, value))
    # As text, whose hash no one can predict, and in which true is not 1, while 1.0 is.
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


@cache
def formats() -> Any:
    """The checker of the `format` keyword."""
    import jsonschema

    checker = jsonschema.FormatChecker()
    checker.checks("regex")(lambda text: not isinstance(text, str) or bool(_searcher(text)))
    # jsonschema passes over these unless other packages are installed, or insists on a time zone.
    times = {"date-time": datetime.datetime, "time": datetime.time, "duration": datetime.timedelta}
    for name, kind in times.items():
        checker.checks(name, msgspec.ValidationError)(
            lambda text, kind=kind: (
                not isinstance(text, str) or msgspec.convert(text, kind) is not None
            )
        )
    return checker
