"""What guards see of a call's arguments, and what the function gets after an approval."""

from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated
from uuid import UUID, uuid4

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PlainSerializer,
    RootModel,
    SecretStr,
    computed_field,
)

from covo_fsm import Agent, Approve, Flow, tool
from covo_fsm.testing import ScriptedProvider, call

ID = "a8098c1a-f86e-11da-bd1a-00112444be1e"


@dataclass
class Refund:
    fee: Decimal
    amount: Decimal = Decimal(600)


class Login(BaseModel):
    password: SecretStr


class Order(BaseModel):
    token: SecretStr
    note: str = Field("", exclude=True)
    card: Annotated[str, PlainSerializer(lambda _: "****")]
    cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]
    count: int = 1

    @computed_field
    def total(self) -> int:
        return self.cents * self.count


ORDER = {"token": "t", "note": "n", "card": "4242", "cents": 2}


async def passes_on(context, call_next):
    return await call_next(context)


@pytest.mark.parametrize("middleware", [[], [passes_on]])
@pytest.mark.parametrize("place", ["before", "needs_approval", "edge", "batch"])
@pytest.mark.parametrize(
    ("hint", "sent", "seen", "got"),
    [
        (UUID, ID.upper(), ID, UUID(ID)),
        (Path, "/etc//./passwd", "/etc/passwd", Path("/etc/passwd")),
        (Annotated[int, AfterValidator(lambda euros: euros * 100)], 1, 100, 100),
        (Refund, {"fee": 2.5}, {"fee": 2.5, "amount": "600"}, Refund(Decimal("2.5"))),
        (Order, ORDER, ORDER | {"cents": 200, "count": 1, "total": 200}, Order(**ORDER)),
        (RootModel[list[UUID]], [ID.upper()], [ID], RootModel[list[UUID]]([ID])),
        (Decimal, 80, 80, Decimal(80)),
        (Login, {"password": "pw"}, {"password": "pw"}, Login(password="pw")),
    ],
)
async def test_a_guard_sees_what_the_function_will_get(hint, sent, seen, got, place, middleware):
    shown, ran = [], []

    def act(x: hint):
        ran.append(x)

    def look(context):
        shown.append((context.calls[0] if place == "batch" else context).arguments["x"])
        return False if place == "needs_approval" else None

    if place == "edge":
        flow = Flow()
        flow.stage("open")
        flow.stage("done")
        flow.edge("open", "done", on=act, guard=look, unknown="stay")
        parts = {"flow": flow}
    elif place == "batch":
        parts = {"tools": [act], "hooks": [SimpleNamespace(before_tool_batch=look)]}
    else:
        parts = {"tools": [tool(act, **{place: look})]}
    model = ScriptedProvider([call("act", x=sent), "Done."])
    await Agent(model, middleware=middleware, **parts).run("Go.")
    assert (shown, ran) == ([seen], [got])


def updating(is_active, middleware, store=None):
    class Changes(BaseModel):
        name: str | None = None
        email: str | None = None
        active: bool = is_active

    @tool(needs_approval=True)
    def update(changes: list[Changes]):
        return changes[0].model_dump(exclude_unset=True)

    def reply(request):
        return "Done." if request.messages[1:] else call("update", changes=[{"name": "Ada"}])

    return Agent(ScriptedProvider(reply), tools=[update], middleware=middleware, store=store)


@pytest.mark.parametrize("middleware", [[], [passes_on]])
@pytest.mark.parametrize(
    ("edit", "later_default", "written"),
    [
        (None, True, '{"name":"Ada"}'),
        ({"name": "Eve"}, True, '{"name":"Eve"}'),
        ({"email": "a@example.com"}, True, '{"name":"Ada","email":"a@example.com"}'),
        (None, False, '{"name":"Ada","active":true}'),
    ],
)
async def test_an_approval_sets_no_field_that_was_left_unset(
    edit, later_default, written, middleware
):
    agent = updating(True, middleware)
    (pending,) = (await agent.run("Go.", session_id="s")).pending
    (shown,) = pending.arguments["changes"]
    assert shown == {"name": "Ada", "email": None, "active": True}
    decision = Approve(edit and {"changes": [shown | edit]})
    later = updating(later_default, middleware, agent.store)
    result = await later.resume("s", {pending.id: decision})
    assert result.messages[-2].text.splitlines()[-1] == written


class Patch(BaseModel):
    name: str = None
    email: str | None = None
    tier: int = 1


A, B, C = {"name": "A"}, {"name": "B", "email": None}, {"tier": 3}


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda rows: None, [A, B, C]),
        (lambda rows: rows[1:], [B, C]),
        (lambda rows: rows[::-1], [C, B, A]),
        (lambda rows: [*rows, {"tier": 1}], [A, B, C, {"tier": 1}]),
        (lambda rows: [rows[2] | {"email": "c"}, rows[0]], [C | {"email": "c"}, A]),
        (lambda rows: [rows[1] | {"tier": 2}], [B | {"tier": 2}]),
        (lambda rows: [rows[0], rows[2] | {"name": "C", "tier": 4}], [A, {"name": "C", "tier": 4}]),
        (lambda rows: [A | {"email": None}, *rows[1:]], [A | {"email": None}, B, C]),
    ],
)
async def test_rows_keep_their_unset_fields_however_a_person_edits_the_list(edit, expected):
    got = []

    @tool(needs_approval=True)
    def update(rows: list[Patch]):
        got.extend(row.model_dump(exclude_unset=True) for row in rows)

    agent = Agent(ScriptedProvider([call("update", rows=[A, B, C]), "Done."]), tools=[update])
    (pending,) = (await agent.run("Go.", session_id="s")).pending
    rows = edit(list(pending.arguments["rows"]))
    await agent.resume("s", {pending.id: Approve(rows and {"rows": rows})})
    assert got == expected


async def test_middleware_that_changes_nothing_leaves_the_default_that_a_guard_saw():
    class Ticket(BaseModel):
        id: UUID = Field(default_factory=uuid4)

    seen = []

    @tool(before=lambda context: seen.append(context.arguments["ticket"]["id"]))
    def file(ticket: Ticket):
        return str(ticket.id)

    model = ScriptedProvider([call("file", ticket={}), "Done."])
    result = await Agent(model, tools=[file], middleware=[passes_on]).run("Go.")
    assert seen == [result.messages[-2].text]
