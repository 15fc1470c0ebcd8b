"""A run's answer as a value of the application's own type."""

import re
from contextlib import suppress
from typing import Any

from covo_fsm.errors import InvalidOutput, UsageError
from covo_fsm.model import OutputSpec
from covo_fsm.tools.fields import Field
from covo_fsm.tools.hints import Shapes, build_at
from covo_fsm.tools.reading import keep_digits, read_json
from covo_fsm.tools.validation import Invalid, NoSchema, Validator

WRAPPER = "value"
FENCE = "```"
OBJECT = re.compile(r'\{\s*"[^"]*"\s*:')
LANGUAGE = re.compile(r"\A *(?:json[c5]?|[a-z]+(?=\s+\S))", re.IGNORECASE)


class OutputShape:
    """The schema of an `output_type`, and the way from a reply's text to a value of it."""

    def __init__(self, output_type: Any) -> None:
        shapes = Shapes()
        try:
            schema, self._build = shapes.of(output_type)
            # Providers take only an object at the root.
            self.is_wrapped = "properties" not in schema
            if self.is_wrapped:
                shapes = Shapes()
                schema, self._build = shapes.object([Field(WRAPPER, output_type)])
        except NoSchema as error:
            raise UsageError(f"output_type has no JSON Schema: {error}") from None
        name = re.sub(r"[^A-Za-z0-9_-]", "_", getattr(output_type, "__name__", "output"))[:64]
        self._validator = Validator(shapes.document(schema))
        self.spec = OutputSpec(name, self._validator.schema)

    def parse(self, text: str) -> Any:
        """The value that a reply's text stands for. Raises `InvalidOutput`."""
        try:
            data = _read_answer(text.strip())
        except ValueError as error:
            raise InvalidOutput(f"the output is not valid JSON: {error}") from None
        if not self.is_wrapped:
            return self._value_of(data)
        # A model that was not constrained may leave the wrapper out.
        bare = {WRAPPER: data}
        if not (isinstance(data, dict) and data.keys() == {WRAPPER}):
            return self._value_of(bare)[WRAPPER]
        try:
            return self._value_of(data)[WRAPPER]
        except InvalidOutput:
            with suppress(InvalidOutput):  # the value's own field may have the wrapper's name
                return self._value_of(bare)[WRAPPER]
            raise

    def _value_of(self, data: Any) -> Any:
        try:
            valid = self._validator.validate(keep_digits(data, self.spec.schema))
            return build_at("", self._build, valid)
        except Invalid as error:
            raise InvalidOutput(f"the output does not fit its schema: {error}") from None


def _read_answer(text: str) -> Any:
    """A model that was not constrained may put its JSON in a code fence, and prose around that."""
    try:
        return read_json(text)
    except ValueError:
        # From the first fence to the last, so that two blocks are no JSON, and neither is taken.
        before, _, rest = text.partition(FENCE)
        inside, closed, after = rest.rpartition(FENCE)
        if not closed:
            raise
    if OBJECT.search(before) or OBJECT.search(after):  # the fence may hold only an example
        raise ValueError("there is JSON both in a code fence and outside it")
    return read_json(LANGUAGE.sub("", inside.strip("`"), count=1))
