"""What the tests of the AG-UI app share."""

import asyncio
import json
import runpy
import socket
import threading
import uuid
from contextlib import contextmanager
from itertools import groupby

import httpx
import uvicorn

from covo_fsm import Deny
from covo_fsm.integrations.agui import AGUIApp, Caller
from covo_fsm.model import Delta, Finish
from tests.support import ROOT


async def by_header(request):
    user = request.headers.get("x-user")
    if user == "banned":
        raise Deny("this account is closed")
    return user and Caller(user, deps=f"deps of {user}")


def say(text, id=None, **more):
    message = {"id": id or uuid.uuid4().hex, "role": "user", "content": text}
    return {"threadId": "t", "runId": uuid.uuid4().hex, "messages": [message], **more}


def answer(interrupt, status="resolved", **payload):
    entry = {"interruptId": interrupt["id"], "status": status, "payload": payload}
    return say("", messages=[], resume=[entry])


def parse(text):
    return [json.loads(frame[6:]) for frame in text.split("\n\n") if frame.startswith("data: ")]


def of_type(events, type):
    return [event for event in events if event["type"] == type]


def text_of(events):
    return "".join(event["delta"] for event in of_type(events, "TEXT_MESSAGE_CONTENT"))


def shown(events):
    """The role and content of each message in the last snapshot."""
    return [
        (m["role"], m.get("content")) for m in of_type(events, "MESSAGES_SNAPSHOT")[-1]["messages"]
    ]


def states(events):
    """Each state in turn, less its revision."""
    snapshots = (event["snapshot"] for event in of_type(events, "STATE_SNAPSHOT"))
    seen = ({key: each[key] for key in each if key != "revision"} for each in snapshots)
    return [state for state, _ in groupby(seen)]


async def tab(client):
    """What a client that has heard everything sends back, under a new run id."""
    events = await client.connect()
    messages = of_type(events, "MESSAGES_SNAPSHOT")[-1]["messages"]
    return say("", messages=messages, state=of_type(events, "STATE_SNAPSHOT")[-1]["snapshot"])


def sending(body, *more, keep=None, **fields):
    """A new request, with the first messages of another and some more."""
    messages = [*body["messages"][:keep], *more]
    return {**body, "runId": uuid.uuid4().hex, "messages": messages, **fields}


def user(content, id=None):
    return say(content, id)["messages"][0]


async def refusal(client, body):
    response = await client.post(body)
    assert response.status_code != 200, response.text
    return f"{response.status_code} {response.json()['detail']}"


class Client:
    """Calls an app of its own, with no network."""

    def __init__(self, agent, authenticate=by_header, **options):
        self.app = AGUIApp(agent, authenticate, **options)

    async def post(self, body=None, path="/", user="u", headers=(), **request):
        headers = {**({"x-user": user} if user else {}), **dict(headers)}
        async with httpx.AsyncClient(transport=httpx.ASGITransport(self.app)) as http:
            return await http.post(f"http://app{path}", json=body, headers=headers, **request)

    async def run(self, body, **request):
        response = await self.post(body, **request)
        assert response.status_code == 200, response.text
        return parse(response.text)

    async def connect(self, **request):
        return await self.run({"threadId": "t"}, path="/connect", **request)

    def open(self, body, path="/"):
        return Connection(self.app, path, body)


class Connection:
    """A response that is read piece by piece, and can be dropped or stalled."""

    def __init__(self, app, path, body):
        self.text = ""
        self.reading = asyncio.Event()
        self.reading.set()
        self._in, self._out = asyncio.Queue(), asyncio.Queue()
        self._in.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        headers = [(b"x-user", b"u"), (b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
        scope["asgi"] = {"spec_version": "2.4"}
        self._task = asyncio.create_task(app(scope, self._in.get, self._send))

    async def _send(self, message):
        await self.reading.wait()
        self._out.put_nowait(message.get("body", b"").decode())

    async def until(self, text):
        while text not in self.text:
            self.text += await self._out.get()

    async def drop(self):
        self._in.put_nowait({"type": "http.disconnect"})
        await self._task

    async def events(self):
        await self._task
        while not self._out.empty():
            self.text += self._out.get_nowait()
        return parse(self.text)


class Halting:
    """A model that stops halfway through its reply until any thread sets `go`."""

    def __init__(self, first="First half,", second=" second half."):
        self.halves = first, second
        self.go = threading.Event()
        self.requests = 0

    async def stream(self, request):
        self.requests += 1
        yield Delta("text", self.halves[0])
        while not self.go.is_set():
            await asyncio.sleep(0.005)
        yield Delta("text", self.halves[1])
        yield Finish()


@contextmanager
def serving(app):
    """The address of an ASGI app that uvicorn serves on loopback, from a thread."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=5)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=[[listening]])
        address = f"http://127.0.0.1:{listening.getsockname()[1]}"
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


def support_app(*arguments):
    return runpy.run_path(ROOT / "examples/support/app.py")["create_app"](*arguments)
