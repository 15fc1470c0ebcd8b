"""`api_key=` as a function."""

import asyncio
import itertools
import traceback

import httpx
import pytest

from covo_fsm import Agent, AuthenticationError
from covo_fsm.providers import OpenAIChat
from tests.providers.dialects import DIALECTS
from tests.providers.mocks import KEY, Mock, refuse


def sync_keys():
    numbers = itertools.count()
    return lambda: f"{KEY}-{next(numbers)}\n"


def async_keys():
    next_key = sync_keys()

    async def key():
        return next_key()

    return key


@pytest.mark.parametrize("keys", [sync_keys, async_keys])
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_it_is_asked_before_each_request_and_retry(dialect, keys):
    mock, model = DIALECTS[dialect].serving(refuse(500), "ok", api_key=keys())
    await Agent(model).run("hi")
    await Agent(model).run("hi")
    sent = [[v[-2:] for v in request.headers.values() if KEY in v] for request in mock.requests]
    assert sent == [["-0"], ["-1"], ["-2"]]


async def test_each_of_overlapping_requests_masks_its_own_key():
    all_sent = asyncio.Barrier(3)

    async def echo(request):
        await all_sent.wait()
        return httpx.Response(401, json={"error": request.headers["authorization"]})

    async with httpx.AsyncClient(transport=httpx.MockTransport(echo)) as client:
        agent = Agent(OpenAIChat("m", api_key=async_keys(), http_client=client))
        errors = await asyncio.gather(*(agent.run("hi") for _ in range(3)), return_exceptions=True)
    assert [error.message for error in errors] == ["Bearer [REDACTED]"] * 3


def failing():
    raise PermissionError(f"cannot exchange {KEY}")


@pytest.mark.parametrize(
    ("function", "told"),
    [
        (failing, "raised PermissionError"),
        *[(lambda v=v: v, "returned no key") for v in (None, " ", KEY.encode(), f"{KEY}\nx")],
    ],
)
async def test_one_that_gives_no_key_is_named_and_leaks_nothing(function, told):
    mock = Mock()
    with pytest.raises(AuthenticationError, match=f"the api_key function {told}") as caught:
        await Agent(mock.model(api_key=function)).run("hi")
    assert caught.value.__context__ is None
    assert KEY not in "".join(traceback.format_exception(caught.value))
    assert mock.requests == []
