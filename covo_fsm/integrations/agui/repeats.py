"""What a request asks of a stored thread: a prompt, decisions, or nothing new."""

from attrs import frozen
from starlette.exceptions import HTTPException

from covo_fsm import Approve, Reject, SessionView
from covo_fsm.integrations.agui.inbound import RunInput, decisions_in, newest_prompt
from covo_fsm.integrations.agui.ledger import Ledger, Receipt, digest
from covo_fsm.integrations.agui.outbound import STORED, interrupt_id


@frozen
class Fresh:
    """A request that the session has not had."""

    receipt: Receipt
    prompt: str | None = None
    decisions: dict[str, Approve | Reject] | None = None


@frozen
class Repeat:
    """A request that brings nothing new. Only the `latest` may take up unfinished work."""

    latest: bool


def classify(
    body: RunInput, user: str, thread: SessionView, under_way: Receipt | None
) -> Fresh | Repeat:
    """Compare a request with those on record, and with that of the run under way."""
    ledger = Ledger(thread.state, thread.messages)
    ledger.receipts += [under_way] if under_way else []
    prompt, decisions = newest_prompt(body), decisions_in(body, user)
    run, answers = digest(body.run_id), digest({id: repr(d) for id, d in decisions.items()})
    message, text = map(digest, prompt or ("", ""))
    same_run, same_message = ledger.find(run=run), ledger.find(message=message)
    resolves = any(entry.status == "resolved" for entry in body.resume or ())

    if same_message and same_message.content != text:
        raise HTTPException(409, "this message id has been used for another text")
    if same_run and same_run.content not in (text, answers):
        raise HTTPException(409, "this runId has been used for another request")
    earlier = same_run or same_message
    if prompt and not prompt[0].startswith(STORED) and not earlier:
        # A client must answer every interrupt, even to go on without them.
        if resolves:
            raise HTTPException(422, "send a new message or resolve interrupts, not both")
        return Fresh(Receipt(run, message, text), prompt=prompt[1])
    if decisions and not same_run:
        pending = {interrupt_id(call): call.id for call in thread.pending}
        earlier = ledger.find(content=answers)
        if decisions.keys() <= pending.keys() and not (earlier and earlier == under_way):
            by_call = {pending[id]: decision for id, decision in decisions.items()}
            return Fresh(Receipt(run, None, answers), decisions=by_call)
        if earlier is None and same_message and not resolves:  # a prompt that set them aside
            earlier = same_message
        if earlier is None:
            unknown = min(decisions.keys() - pending.keys())
            raise HTTPException(409, f"interrupt {unknown!r:.80} is not pending in this thread")
    if earlier:
        return Repeat(latest=earlier == ledger.receipts[-1])
    if not (prompt and thread.messages):
        raise HTTPException(422, "the request has no new user message, and no resume")
    return Repeat(latest=True)
