"""From the arguments of a call to the keywords of a function, and the defaults that guards see."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Annotated, Any, get_args, get_origin

from covo_fsm._support.json import dumps
from covo_fsm._support.schema import Schema
from covo_fsm.tools.fields import REQUIRED, Field, alias_of
from covo_fsm.tools.hints import Shapes
from covo_fsm.tools.results import UnfaithfulResult, as_data
from covo_fsm.tools.signature import Signature
from covo_fsm.tools.validation import Invalid, Validator

Arguments = dict[str, Any]


class Parameters:
    """The parameters of a tool whose schema was written by hand."""

    def __init__(self, schema: Schema, signature: Signature) -> None:
        self._validator = Validator(schema)
        self._signature = signature
        self.schema = self._validator.schema
        self.defaults: Arguments = self._declared_defaults()
        self.default_values: Arguments = {}  # as the function's own types
        self.hints: dict[str, Any] = {}

    def _declared_defaults(self) -> Arguments:
        """The function's own, or else the schema's. Not `None`, which may differ from no value."""
        own = {p.name: p.default for p in self._signature.parameters if p.default is not p.empty}
        defaults: Arguments = {}
        for name, part in self.schema.get("properties", {}).items():
            default = own.get(name, part.get("default") if isinstance(part, dict) else None)
            if isinstance(default, str | int | float | list | dict) and self._signature.takes(name):
                with suppress(UnfaithfulResult):
                    defaults |= {name: data} if (data := as_data(default)) == default else {}
        return defaults

    def keyword_of(self, name: str) -> str:
        """The function's own name for an argument."""
        return name

    def parse(self, arguments: Any) -> tuple[Arguments, Arguments]:
        """Valid arguments as JSON data, and as the function's keywords. Raises `Invalid`."""
        try:
            data = self._validator.validate(arguments)
        except Invalid:
            if not (shown := self._defaults_among(arguments)):
                raise
            # A schema may refuse its own default, or refuse it beside some other argument.
            data = self._validator.validate({k: v for k, v in arguments.items() if k not in shown})
        for key in data:  # a schema is open to any key unless it says otherwise; a function is not
            if not self._signature.takes(key):
                raise Invalid("there is no such parameter", [key])
        return data, dict(data)

    def _defaults_among(self, arguments: Any) -> list[str]:
        if not isinstance(arguments, dict):
            return []
        return [
            name
            for name, default in self.defaults.items()
            if name in arguments
            and isinstance(arguments[name], type(default))
            and arguments[name] == default
            and dumps(arguments[name]) == dumps(default)  # in Python, True == 1
        ]


class HintedParameters(Parameters):
    """The parameters of a tool whose schema comes from its type hints. Raises `NoSchema`."""

    def __init__(
        self, fields: list[Field], signature: Signature, names: Mapping[str, Any] | None
    ) -> None:
        # For a Pydantic `Field(...)`, which Python itself would pass as the value.
        self._makers: dict[str, Callable[[], Any]] = {}
        self._keywords: dict[str, str] = {}
        fields = [self._plain(field) for field in fields]
        shapes = Shapes(names)
        schema, self._build = shapes.object(fields)
        super().__init__(shapes.document(schema), signature)
        self.hints = {field.name: field.hint for field in fields}
        self._each_alone = Validator(shapes.document(schema | {"required": []}))
        self.default_values = {f.name: f.default for f in fields if f.default is not REQUIRED}
        for name, default in self.default_values.items():
            self.defaults |= self._written(name, default)

    def _declared_defaults(self) -> Arguments:
        return {}  # they are written once the types are known

    def keyword_of(self, name: str) -> str:
        return self._keywords.get(name, name)

    def _plain(self, field: Field) -> Field:
        """The field, with what a Pydantic `Field(...)` in its default or its hint says of it."""
        name, hint, default, description = field
        hint, *notes = get_args(hint) if get_origin(hint) is Annotated else [hint]
        infos = [note for note in (*notes, default) if _is_field_info(note)]
        if not infos:
            return field
        from covo_fsm.tools.pydantic_types import type_part

        if _is_field_info(default):
            notes, default = [*notes, default], REQUIRED
        name = next(filter(None, map(alias_of, reversed(infos))), name)
        self._keywords[name] = field.name
        for info in infos:
            if default is REQUIRED and not info.is_required():
                self._makers[name] = partial(info.get_default, call_default_factory=True)
                default = ... if info.default_factory else info.default
        notes = [part for n in notes for part in (type_part(n) if _is_field_info(n) else [n])]
        return Field(name, Annotated[hint, *notes], default, description)

    def parse(self, arguments: Any) -> tuple[Arguments, Arguments]:
        # A default that comes back as it was shown is that default, even one outside the schema.
        shown = self._defaults_among(arguments) if self.defaults else None
        if shown:
            arguments = {name: item for name, item in arguments.items() if name not in shown}
        data = self._validator.validate(arguments)
        values = self._build(data)
        if self._validator.lenient:  # guards must see what a before-validator made of a value
            for name, sent in list(data.items()):
                data |= self._written(name, values[name], sent)
        for name in shown or ():
            data[name] = deepcopy(self.defaults[name])
            values[name] = deepcopy(self.default_values[name])
        for name, make in self._makers.items():
            if name not in values:
                values[name] = make()
                data |= {} if name in self.defaults else self._written(name, values[name])
        if self._keywords:
            values = {self._keywords.get(name, name): value for name, value in values.items()}
        return data, values

    def _written(self, name: str, value: Any, sent: Any = None) -> Arguments:
        """The argument that stands for this value, or none if JSON cannot say it in full."""
        if isinstance(value, Iterator):
            return {}
        try:
            data = _parts_like(sent, as_data(value))
            equals = (value, list(value)) if type(value) is tuple else (value,)
            if sent is None and data in equals:
                return {name: data}
            built = self._build(self._each_alone.validate({name: data}))
            return {name: data} if built.get(name) in equals else {}
        except (UnfaithfulResult, Invalid, ValueError):  # the last from an array's `==`
            return {}


def _is_field_info(value: Any) -> bool:
    return any(cls.__name__ == "FieldInfo" for cls in type(value).__mro__)


def _parts_like(sent: Any, data: Any) -> Any:
    """The data without the keys that were not sent, so that what was unset stays unset."""
    if isinstance(sent, dict) and isinstance(data, dict) and sent.keys() <= data.keys():
        return {key: _parts_like(item, data[key]) for key, item in sent.items()}
    if isinstance(sent, list) and isinstance(data, list) and len(sent) == len(data):
        return list(map(_parts_like, sent, data))
    return data
