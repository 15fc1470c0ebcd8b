"""What a tool returns, as the model gets it: all of it, or with a note of what is missing."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from inspect import isawaitable
from math import inf
from typing import Any, TypeVar

from covo_fsm._support.callbacks import awaited
from covo_fsm._support.json import MAX_DEPTH, dumps
from covo_fsm._support.threads import ThreadCall, on_new_thread
from covo_fsm.errors import UsageError, describe
from covo_fsm.messages import File, Image
from covo_fsm.tools.result_forms import MAX_VALUES, NoForm, finite, form_of, labelled, with_columns

T = TypeVar("T")

MAX_RESULT_CHARACTERS = 32 * 2**20
QUICK_VALUES = 4000  # so many can be walked in about 5 ms
FEW_ITEMS = 8
SCALARS = frozenset({str, int, float, bool, type(None)})
CUT = "[the rest is left out: the result is over the size limit]"
TOO_DEEP = f"[left out: nested more than {MAX_DEPTH} levels deep]"
CYCLE = "[a reference to a value that holds this one]"


class UnfaithfulResult(UsageError):
    """A tool ran, but returned a value that has no faithful form as text or JSON."""


class _Elsewhere(Exception):
    """A walk is given up, to be made on another thread."""


class Reading:
    """A thread cannot be cancelled, so it stops reading a value once that `is_given_up`."""

    is_given_up = False
    has_met_lazy = False


def fetch(value: Any, *, on_loop: bool, until: Reading | None = None) -> Any:
    """A tool's value, with each generator, cursor or query in it read into a list.

    Call this on the thread that ran the tool; `on_loop` says whether that is the event loop's.
    If the value is large, or only the loop can read some of it, the result is an awaitable of it.
    """
    if type(value) in SCALARS:
        return value
    if isawaitable(value):
        return _fetch_awaited(value)
    try:
        return _Fetching(on_loop, until, QUICK_VALUES if on_loop else inf).fetch(value)
    except _Elsewhere:
        return _fetch_large(_outer_copy(value))


async def _fetch_large(value: Any) -> Any:
    try:
        return await _on_thread(lambda: _Looking(True, None).fetch(value))
    except _Elsewhere:
        return await awaited(_Fetching(True, None).fetch(value))


async def _fetch_awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaited(fetch(await awaitable, on_loop=True))


async def rendered(value: Any) -> tuple[str, tuple[Image | File, ...]]:
    """What `render` gives, without keeping other runs waiting."""
    try:
        return render(value, QUICK_VALUES)
    except _Elsewhere:
        return await _on_thread(partial(render, _outer_copy(value)))


async def _on_thread(work: Callable[[], T]) -> T:
    """The tool has returned, so a stop or a timeout is too late to cost it its result."""
    try:
        result: T = await ThreadCall(work, on_new_thread).finish()
    finally:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0)  # where one that was put off strikes
    return result


def _outer_copy(value: Any, levels: int = 3) -> Any:
    """Others may add to a list or clear it while a thread reads it."""
    if type(value) not in (dict, list):
        return value
    copy = value.copy()
    if levels and len(copy) <= FEW_ITEMS:
        for key in copy if type(copy) is dict else range(len(copy)):
            copy[key] = _outer_copy(copy[key], levels - 1)
    return copy


def render(value: Any, patience: float = inf) -> tuple[str, tuple[Image | File, ...]]:
    """A tool's value as text, and any images or files. Raises `UnfaithfulResult`."""
    if isinstance(value, str):
        return _within_limit(value), ()
    walk = _Walk(patience)
    parts = value if isinstance(value, list | tuple) else (value,)
    if not any(issubclass(kind, (Image, File)) for kind in set(map(type, parts))):
        return _within_limit(walk.text(value)), tuple(walk.attachments)
    texts = []
    for part in parts:
        if isinstance(part, Image | File):
            walk.attachments.append(part)
        else:
            texts.append(part if isinstance(part, str) else walk.text(part))
    return _within_limit("\n".join(texts)), tuple(walk.attachments)


def as_data(value: Any) -> Any:
    """A value as JSON data. Raises `UnfaithfulResult`."""
    return _Walk().visit(value)


def is_cut(text: str) -> bool:
    """Whether `render` has left out the rest of a value."""
    return text.rstrip('"]}').endswith(CUT.rstrip("]"))


def _within_limit(text: str) -> str:
    return text if len(text) <= MAX_RESULT_CHARACTERS else f"{text[:MAX_RESULT_CHARACTERS]}\n{CUT}"


class _Walk:
    """Makes JSON data of one value, as far as the size limit.

    After `patience` values it raises `_Elsewhere`, to be begun again on a thread.
    """

    def __init__(self, patience: float = inf) -> None:
        self._patience = patience
        self.attachments: list[Image | File] = []
        self._characters = self._values = 0
        self._holders: list[int] = []  # the ids of the values that we are inside
        self._path: list[Any] = []

    @property
    def is_full(self) -> bool:
        if self._values > self._patience:
            raise _Elsewhere
        return self._values >= MAX_VALUES or self._characters > MAX_RESULT_CHARACTERS

    def text(self, value: Any) -> str:
        data = self.visit(value)
        try:
            return dumps(data).decode()
        except ValueError as error:  # an integer of more digits than Python will write
            raise UnfaithfulResult(f"the result cannot be written as JSON: {error}") from None

    def visit(self, value: Any) -> Any:
        kind = type(value)
        if kind not in SCALARS:
            return self._visit_object(value)
        self._values += 1
        if kind is str:
            self._characters += len(value)
        elif kind is int:
            self._characters += value.bit_length() // 4
        elif kind is float:
            return self._float(value)
        return value

    def _float(self, value: float) -> float | str:
        return finite(value)

    def _visit_object(self, value: Any) -> Any:
        if isinstance(value, Image | File):
            self.attachments.append(value)
            return self.visit(f"[attachment {len(self.attachments)}: {value.name or value.kind}]")
        if id(value) in self._holders:
            return self.visit(CYCLE)
        if len(self._holders) == MAX_DEPTH:
            return self.visit(TOO_DEEP)
        try:
            form = value if type(value) in (dict, list) else form_of(value)
            if type(form) is dict:
                form = self._keyed(form)
        except Exception as error:
            return self._without_form(value, error)
        self._holders.append(id(value))
        data = self._visit_form(value, form)
        self._holders.pop()
        return data

    def _keyed(self, form: dict[Any, Any]) -> dict[Any, Any]:
        return form if all(type(key) is str for key in form) else labelled(form, form.values())

    def _without_form(self, value: Any, error: Exception) -> Any:
        path = "".join(f"[{key!r}]" for key in self._path)
        if isinstance(error, NoForm):
            raise UnfaithfulResult(f"result{path}: {error}") from None
        problem = NoForm(value, f"Return JSON data instead; converting it gave {describe(error)}")
        raise UnfaithfulResult(f"result{path}: {problem}") from error

    def _visit_form(self, value: Any, form: Any) -> Any:
        if type(form) is dict:
            return self._object(form)
        if form is value or isinstance(form, list | Iterator):
            return self._array(form)
        return self.visit(form)

    def _object(self, fields: dict[Any, Any]) -> dict[Any, Any]:
        self._values += 1
        data: dict[Any, Any] = {}
        for key, item in fields.copy().items():
            if self.is_full:
                return data | {"...": CUT}
            self._characters += len(key) if type(key) is str else 0
            data[key] = self._visit_at(key, item)
        return data

    def _array(self, items: Iterable[Any]) -> list[Any]:
        self._values += 1
        data: list[Any] = []
        for item in items:
            if not self._add(data, with_columns(items, item)):
                break
        return data

    def _add(self, data: list[Any], item: Any) -> bool:
        """Add an item to a list, or else the note that there is no room for it."""
        has_room = not self.is_full
        data.append(self._visit_at(len(data), item) if has_room else CUT)
        return has_room

    def _visit_at(self, key: Any, item: Any) -> Any:
        self._path.append(key)
        data = self.visit(item)
        self._path.pop()
        return data


class _Fetching(_Walk):
    """The same walk, which leaves each value as it was unless something lazy is in it."""

    def __init__(self, on_loop: bool, until: Reading | None, patience: float = inf) -> None:
        super().__init__(patience)
        self.streams: list[tuple[Any, list[Any]]] = []  # each with the list that it is to fill
        self._on_loop = on_loop
        self._until = until
        self._lazy_values = 0
        self._reading = 0  # how many lazy values we are inside

    @property
    def is_full(self) -> bool:
        is_given_up = self._until is not None and self._until.is_given_up
        return is_given_up or super().is_full

    def fetch(self, value: Any) -> Any:
        value = self.visit(value)
        return self.finish(value) if self.streams else value

    def _meet_lazy(self) -> None:
        self._lazy_values += 1
        self._patience = inf  # what has been read cannot be read again
        if self._until:
            self._until.has_met_lazy = True

    def _float(self, value: float) -> float:
        return value

    def _keyed(self, form: dict[Any, Any]) -> dict[Any, Any]:
        return form

    def _without_form(self, value: Any, error: Exception) -> Any:
        self._values += 1
        return value  # middleware may yet make something of it

    def _visit_object(self, value: Any) -> Any:
        # A query that can be read both ways, as Django's can, must not block the loop.
        if isinstance(value, AsyncIterable) and (self._on_loop or not isinstance(value, Iterable)):
            self._meet_lazy()
            self._values += 1
            self.streams.append((value, []))
            return self.streams[-1][1]
        if isinstance(value, Image | File):
            self._characters += len(value.data or b"")
        before = self._lazy_values
        data = super()._visit_object(value)
        # A generator may give the same dict each time, changed, so what it gives is copied.
        is_reusable = self._reading and type(value) in (dict, list)
        return data if is_reusable or self._lazy_values != before else value

    def _visit_form(self, value: Any, form: Any) -> Any:
        lazy = isinstance(value, Iterator) or (form is value and not isinstance(value, Collection))
        if lazy:
            self._meet_lazy()
        self._reading += lazy
        data = super()._visit_form(value, form)
        self._reading -= lazy
        return data

    async def finish(self, value: Any) -> Any:
        """Read the async iterables, and those that they give, and return the value."""
        self._on_loop, self._until, self._reading = True, None, 1
        for source, data in self.streams:
            items = aiter(source)
            try:
                async for item in items:
                    if not self._add(data, with_columns(source, item)):
                        break
            finally:
                if hasattr(items, "aclose"):
                    await items.aclose()
        return value


class _Looking(_Fetching):
    """On a thread that did not run the tool, and so may read nothing that is lazy."""

    def _meet_lazy(self) -> None:
        raise _Elsewhere
