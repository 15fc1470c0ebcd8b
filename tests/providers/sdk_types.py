"""Request bodies, checked against the official SDKs' types.

Pydantic validates an `Iterable` only as it is read, and lets a `TypedDict` have unknown keys. So
this walks the types itself.
"""

import json
from collections.abc import Iterable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict


class Misfit(Exception):
    """A body is not of the SDK's type."""


@cache
def _fields(kind):
    return get_type_hints(kind, include_extras=True)


def _check(value, kind, path):
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Required, NotRequired, Annotated):
        return _check(value, arguments[0], path)
    if origin in (Union, UnionType):
        misfits = []
        for member in arguments:
            try:
                return _check(value, member, path)
            except Misfit as misfit:
                misfits.append(misfit)
        raise max(misfits, key=lambda misfit: len(misfit.args[0]))
    inner = []
    if is_typeddict(kind):
        fields = _fields(kind)
        required = {name for name, field in fields.items() if get_origin(field) is Required}
        fits = isinstance(value, dict) and required <= value.keys() <= fields.keys()
        inner = [(key, item, fields[key]) for key, item in value.items()] if fits else []
    elif origin is Literal:
        fits = any(value == each and type(value) is type(each) for each in arguments)
    elif origin and issubclass(origin, Mapping):
        fits = isinstance(value, dict)
        inner = [(key, item, arguments[1]) for key, item in value.items()] if fits else []
    elif origin and (issubclass(origin, Iterable) or origin.__name__ == "SequenceNotStr"):
        fits = isinstance(value, list)
        inner = [(at, item, arguments[0]) for at, item in enumerate(value)] if fits else []
    else:
        anything = kind in (object, Any)
        fits = anything or type(value) is (kind or NoneType) or (kind, type(value)) == (float, int)
    if not fits:
        raise Misfit(path, f"{value!r:.200} is no {kind!r:.200}")
    for key, item, field in inner:
        _check(item, field, (*path, key))
    return None


def _chat(body):
    from openai.types.chat import completion_create_params as params

    streaming = params.CompletionCreateParamsStreaming
    _check(body, streaming | params.CompletionCreateParamsNonStreaming, ())


def _responses(body):
    from openai.types.responses import response_create_params as params

    _check(body, params.ResponseCreateParamsStreaming | params.ResponseCreateParamsNonStreaming, ())


def _anthropic(body):
    from anthropic.types import message_create_params as params

    _check(body, params.MessageCreateParamsStreaming | params.MessageCreateParamsNonStreaming, ())


def _anthropic_beta(body):
    from anthropic.types.beta import message_create_params as params

    _check(body, params.MessageCreateParamsStreaming | params.MessageCreateParamsNonStreaming, ())


@cache
def _gemini_request():
    from google.genai import types
    from pydantic import BaseModel

    class Request(BaseModel, extra="forbid"):  # the SDK has a type for each field, not the whole
        contents: list[types.Content]
        systemInstruction: types.Content | None = None
        tools: list[types.Tool] | None = None
        toolConfig: types.ToolConfig | None = None
        generationConfig: types.GenerationConfig | None = None

    return Request


def _gemini(body):
    try:
        _gemini_request().model_validate_json(json.dumps(body))
    except (ValueError, UserWarning) as error:  # at an unknown member of an enum, it only warns
        raise Misfit((), str(error)) from None


CHECKS = {
    "openai-chat": _chat,
    "openai-responses": _responses,
    "anthropic": _anthropic,
    "anthropic-beta": _anthropic_beta,
    "gemini": _gemini,
}
