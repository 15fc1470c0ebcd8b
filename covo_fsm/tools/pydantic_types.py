"""The schemas and values of Pydantic's types. This is imported only for a hint that is one."""

from collections.abc import Callable
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from covo_fsm._support.json import dumps
from covo_fsm._support.schema import Schema, subschemas
from covo_fsm.tools.reading import DECIMAL_PATTERN
from covo_fsm.tools.validation import PREPROCESSED, Invalid, NoSchema


class _Generator(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> Schema:
        """With the pattern by which a `Decimal` is told from `float | str`."""
        made = super().decimal_schema(schema)
        for member in made.get("anyOf", [made]):
            if member.get("type") == "string":
                member["pattern"] = DECIMAL_PATTERN
        return made

    def function_before_schema(self, schema: Any) -> Schema:
        return _marked(super().function_before_schema(schema), schema)

    def function_wrap_schema(self, schema: Any) -> Schema:
        return _marked(super().function_wrap_schema(schema), schema)


def _marked(made: Schema, core_schema: Any) -> Schema:
    module = getattr(core_schema["function"]["function"], "__module__", None) or ""
    return made if module.startswith("pydantic.") else made | {PREPROCESSED: True}


def shape_of(hint: Any) -> tuple[Schema, Callable[[Any], Any]]:
    """A hint's schema, and the function that builds its values. Raises `NoSchema`."""
    try:
        adapter = pydantic.TypeAdapter(hint)
        schema = adapter.json_schema(schema_generator=_Generator)
    except pydantic.PydanticUserError as error:
        raise NoSchema(f"{hint!r} ({error.message})") from None
    for part in subschemas(schema):
        part.pop("title", None)
        part.pop("discriminator", None)
        if "properties" in part:
            part.setdefault("additionalProperties", False)

    def build(data: Any) -> Any:
        try:
            return adapter.validate_json(dumps(data))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise Invalid(first["msg"], list(first["loc"])) from None

    return schema, build


def type_part(info: Any) -> Any:
    """A `Field(...)` without its default and alias, which Pydantic takes only in a class."""
    names = ("description", "examples", "discriminator", "json_schema_extra")
    return (pydantic.Field(**{name: getattr(info, name) for name in names}), *info.metadata)
