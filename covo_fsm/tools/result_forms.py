"""What a value is made of, for each kind of value that a tool may return.

Libraries are known by the names of their classes and methods, so that none is imported.
"""

import dataclasses
import datetime
import decimal
import enum
import math
import numbers
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count
from operator import attrgetter, eq, methodcaller
from typing import Any

import attrs
import msgspec

from covo_fsm._support.json import dumps, has_own_str, tuple_text
from covo_fsm.tools.fields import pydantic_name

MAX_VALUES = 1_000_000
WRITTEN_AS_TEXT = (
    *(bytes, bytearray, memoryview, decimal.Decimal),
    *(datetime.datetime, datetime.date, datetime.time, datetime.timedelta),
)
# An array or a table prints only its ends, so its `str` will not do.
MARKS_OF_AN_ARRAY = ("__array__", "__arrow_c_stream__", "shape", "collect_schema")
# How Polars, Arrow, PyTorch, xarray and their like give all that they hold.
EXPORTS = ("to_dicts", "to_pylist", "tolist", "to_list", "to_dict")
SECRET_COLUMN = re.compile(
    r"passw|passphrase|secret|credential|private|card_?num|session_?(id|data)|recovery|"
    r"(token|key|hash|digest|cookie)$|(^|_)(pass|pwd?|salt|seed|pin|t?otp|ssn|cvv|auth)(_|$)",
    re.IGNORECASE,
)
WITHHELD = "[left out: it may be a secret]"


class NoForm(Exception):
    """A value that cannot be told in full, with what to return instead."""

    def __init__(self, value: Any, advice: str) -> None:
        super().__init__(f"{type(value).__qualname__} has no faithful form for a model. {advice}")


def form_of(value: Any) -> Any:
    """One step toward JSON: a scalar, or a dict or an iterable of values that may need more."""
    return _way_for(type(value))(value)  # type: ignore[arg-type]


@lru_cache(1024)
def _way_for(cls: type) -> Callable[[Any], Any]:
    for base in cls.__mro__:
        if way := BY_LIBRARY.get((base.__module__.partition(".")[0], base.__name__)):
            return way
    if issubclass(cls, enum.Enum):
        return attrgetter("value")
    if cls in WRITTEN_AS_TEXT:
        return msgspec.to_builtins
    if issubclass(cls, str):
        return str.__str__
    if issubclass(cls, int | float) and not has_own_str(cls):
        return int if issubclass(cls, int) else float
    if hasattr(cls, "_sa_class_manager"):  # which may be a dataclass or a SQLModel too
        return _sqlmodel_instance if hasattr(cls, "model_dump") else _sqlalchemy_instance
    if hasattr(cls, "model_dump"):
        return _pydantic_model
    if dataclasses.is_dataclass(cls) or attrs.has(cls) or issubclass(cls, msgspec.Struct):
        return _record
    if issubclass(cls, Sequence) and hasattr(cls, "_fields"):  # a named tuple or a database row
        return lambda row: labelled(row._fields, row)
    if any(hasattr(cls, mark) for mark in MARKS_OF_AN_ARRAY):
        return next((methodcaller(name) for name in EXPORTS if hasattr(cls, name)), _refuse)
    if issubclass(cls, dict):
        return dict
    if issubclass(cls, Mapping):
        return _mapping
    if issubclass(cls, Iterator | list | tuple | set | frozenset):
        return _items
    if has_own_str(cls) or issubclass(cls, numbers.Number):
        return str
    # Never its repr or its attributes, which tend to hold such things as a client's password.
    return _items if issubclass(cls, Iterable) else _refuse


def _refuse(value: Any) -> Any:
    raise NoForm(value, "Return text, JSON data or a dataclass instead")


def labelled(labels: Iterable[Any], values: Iterable[Any]) -> dict[str, Any]:
    """A dict with text for keys. A label that comes again is numbered, as in `id (2)`."""
    made: dict[str, Any] = {}
    repeats = Counter[str]()
    for label, value in zip(labels, values, strict=True):
        key = text = label if type(label) is str else _label_text(label)
        while key in made:
            repeats[text] += 1
            key = f"{text} ({repeats[text] + 1})"
        made[key] = value
    return made


def _label_text(label: Any) -> str:
    form = _label_data(label)
    if isinstance(form, str):
        return form
    return tuple_text(form) if isinstance(form, list) else dumps(form).decode()


def _label_data(label: Any) -> Any:
    if label is None or type(label) in (str, int, bool):
        return label
    if type(label) is float:
        return finite(label)
    form = form_of(label)
    if isinstance(form, dict):
        return {key: _label_data(item) for key, item in form.items()}
    is_many = isinstance(form, Iterable) and not isinstance(form, str)
    return list(map(_label_data, form)) if is_many else _label_data(form)


def finite(number: float) -> float | str:
    """The number, or its name if JSON would write `null` for it."""
    return number if math.isfinite(number) else str(decimal.Decimal(number))


def _mapping(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    pairs = list(mapping.items())  # which may repeat a key, as headers do
    return labelled((key for key, _ in pairs), (item for _, item in pairs))


def _record(record: Any) -> dict[str, Any]:
    cls: Any = type(record)
    made = {}
    if isinstance(record, msgspec.Struct):
        names = list(cls.__struct_fields__)
        if (config := cls.__struct_config__).tag_field:
            made[config.tag_field] = config.tag
    elif attrs.has(cls):
        names = [field.name for field in attrs.fields(cls) if not field.name.startswith("_")]
    else:
        names = [field.name for field in dataclasses.fields(cls)]
    for name in names:
        if (item := getattr(record, name, msgspec.UNSET)) is not msgspec.UNSET:
            made[pydantic_name(cls, name)] = item
    return made


def _pydantic_model(model: Any) -> Any:
    return _as_in_schema(model, model.model_dump(mode="json", by_alias=False))


def _as_in_schema(value: Any, dumped: Any) -> Any:
    """What Pydantic dumped, under the names that it reads, which may not be those it writes."""
    if isinstance(value, Iterator) and isinstance(dumped, list):
        return iter(dumped)  # dumping has used it up, so these items are to be kept
    if getattr(type(value), "__pydantic_root_model__", False):
        return _as_in_schema(value.root, dumped)
    if isinstance(dumped, dict) and hasattr(type(value), "__pydantic_fields__"):
        return {
            pydantic_name(type(value), name): _as_in_schema(getattr(value, name, None), item)
            for name, item in dumped.items()
        }
    if isinstance(value, dict) and isinstance(dumped, dict) and len(value) == len(dumped):
        items = map(_as_in_schema, value.values(), dumped.values())
        return dict(zip(dumped, items, strict=True))
    if isinstance(value, Collection) and isinstance(dumped, list) and len(value) == len(dumped):
        return list(map(_as_in_schema, value, dumped))
    return dumped


def _items(items: Any) -> Any:
    """An iterable as it is, unless it is the cursor of a statement that gives no rows."""
    if hasattr(items, "fetchone"):
        has_rows = getattr(items, "returns_rows", getattr(items, "description", True))
        if not has_rows:
            return {"rowcount": items.rowcount}
    return items


def with_columns(source: Any, item: Any) -> Any:
    """An item, with the names of its columns if it is a bare row from a database cursor."""
    if type(item) is tuple and hasattr(source, "fetchone") and hasattr(source, "description"):
        return labelled((column[0] for column in source.description), item)
    return item


def _columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of an ORM instance. No one chose them, so secrets are left out."""
    return {
        name: WITHHELD if SECRET_COLUMN.search(name) else item
        for name, item in row.items()
        if not name.startswith("_")
    }


def _django_instance(instance: Any) -> dict[str, Any]:
    return _columns(vars(instance))


def _sqlmodel_instance(instance: Any) -> dict[str, Any]:
    return _columns(_pydantic_model(instance))


def _sqlalchemy_instance(instance: Any) -> dict[str, Any]:
    state = instance._sa_instance_state
    expired = state.expired_attributes.intersection(state.mapper.column_attrs.keys())
    if expired and state.detached:
        raise NoForm(instance, "A commit expired it: return its columns before its session closes")
    wanted = expired | state.dict.keys()
    names = [name for name in state.mapper.attrs.keys() if name in wanted]  # noqa: SIM118
    return _columns({name: getattr(instance, name) for name in names})


def _numpy(array: Any) -> Any:
    names, kind = array.dtype.names, array.dtype.kind
    if array.ndim > 1:
        return iter(getattr(array, "A", array))  # a row of a matrix is a matrix again
    if array.ndim == 1:
        return iter(array) if names or kind in "mM" else array[: MAX_VALUES + 1].tolist()
    if names:
        return {name: array[name] for name in names}
    # `tolist` makes bare integers of fine times, and has no Python type for a long double.
    return str(array) if kind in "mM" or array.dtype.char in "gG" else array.tolist()


def _data_frame(frame: Any) -> Any:
    index = frame.index
    if not len(index):
        return {"columns": list(frame.columns), "rows": []}
    if index.names == [None] and index.dtype.kind == "i" and all(map(eq, index, count())):
        labels, rows = list(frame.columns), frame.itertuples(index=False, name=None)
    else:
        labels = ["index" if name is None else name for name in index.names] + list(frame.columns)
        rows = frame.itertuples(name=None)
        if index.nlevels > 1:
            rows = ((*row[0], *row[1:]) for row in rows)
    keys = list(labelled(labels, labels))
    return (dict(zip(keys, map(_cell, row), strict=True)) for row in rows)


def _cell(cell: Any) -> Any:
    """In pandas, NaN stands for a missing value of any type."""
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def _series(series: Any) -> Any:
    return _data_frame(series.to_frame("value" if series.name is None else series.name))


def _arrow_table(table: Any) -> Any:
    """Its own `to_pylist` drops a column whose name comes twice."""
    return (labelled(table.column_names, row) for row in zip(*table.columns, strict=True))


BY_LIBRARY: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("numpy", "ndarray"): _numpy,
    ("numpy", "generic"): _numpy,
    ("numpy", "dtype"): str,
    ("pandas", "DataFrame"): _data_frame,
    ("pandas", "Series"): _series,
    ("pandas", "NAType"): lambda _: None,
    ("pandas", "NaTType"): lambda _: None,
    ("pyarrow", "_Tabular"): _arrow_table,
    ("pyarrow", "Scalar"): methodcaller("as_py"),
    ("pint", "PlainQuantity"): lambda amount: {"value": amount.m, "unit": str(amount.u)},
    ("django", "Model"): _django_instance,
    ("django", "BaseManager"): _refuse,
    ("sqlalchemy", "Query"): _items,  # its `str` is its SQL
    ("sqlalchemy", "RowMapping"): lambda row: labelled(row.keys(), row._data),
    ("sqlite3", "Row"): lambda row: labelled(row.keys(), row),
}
