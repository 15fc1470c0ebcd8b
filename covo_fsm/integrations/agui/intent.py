"""What a request asks of a stored thread.

The protocol has no word for an edit or a regenerate: a client sends a shorter conversation. So does
a stale tab, or a client that lost a reply. But a client also sends back the last state that it
heard, and the `revision` in that tells them apart.
"""

from attrs import Factory, frozen
from starlette.exceptions import HTTPException

from covo_fsm import Decision, Prompt, Reject, Result, SessionView, UserMessage, call_notes
from covo_fsm.integrations.agui.content import Attachments, Parts, gist
from covo_fsm.integrations.agui.inbound import RunAgentInput, Sent, decisions_in
from covo_fsm.integrations.agui.ledger import Ledger, Receipt, digest
from covo_fsm.integrations.agui.outbound import interrupt_id
from covo_fsm.integrations.agui.transcript import STORED, Transcript

MOVED_ON = "the thread has changed since this client heard of it: call /connect, and try again"
UNANSWERED = "The user sent a new message instead."


@frozen
class Rewind:
    """Where to go back to, and from which revision."""

    before: int
    revision: str


@frozen
class Fresh:
    """A request that the session has not had. Its parts are acted on in this order."""

    receipt: Receipt
    rewind: Rewind | None = None
    decisions: dict[str, Decision] = Factory(dict)
    prompt: Prompt | None = None


@frozen
class Repeat:
    """A request that brings nothing new. Only the `latest` may take up unfinished work."""

    latest: bool


class Reading:
    """One request, compared with a thread and with the request whose run is `under_way`."""

    def __init__(
        self,
        body: RunAgentInput,
        user: str,
        thread: SessionView,
        transcript: Transcript,
        attachments: Attachments,
        under_way: Receipt | None,
    ) -> None:
        self._body, self._user, self._thread = body, user, thread
        self._transcript, self._attachments, self._under_way = transcript, attachments, under_way
        self._ledger = Ledger(thread.state, thread.messages)
        self._ledger.receipts += [under_way] if under_way else []
        self._sent = body.messages
        self._prompts = [each for each in self._sent if each.role == "user"]
        self._new = self._unheard()
        self._resume = decisions_in(body, user)
        self._resolves = any(entry.status == "resolved" for entry in body.resume or ())
        # CopilotKit copies the answer to an interrupt into a tool message. That is no result.
        resumed = {id.rpartition(":")[0] for id in self._resume}
        self._results = {
            each.tool_call_id: each
            for each in self._sent
            if each.role == "tool" and not _is_ours(each) and each.tool_call_id not in resumed
        }

    def _unheard(self) -> list[Sent]:
        """The messages after the last that came from us, or that we have taken."""
        taken = {receipt.message for receipt in self._ledger.receipts}
        for each in self._sent:
            if each.role == "assistant" and not _is_ours(each):
                raise HTTPException(422, f"message {each.id!r:.80}: a client cannot write a reply")
        for place, each in reversed(list(enumerate(self._sent))):
            if _is_ours(each) or digest(each.id) in taken:
                return self._sent[place + 1 :]
        return self._sent

    def intent(self) -> Fresh | Repeat:
        """What to do. Raises if the request cannot be met as it stands."""
        ledger, newest = self._ledger, self._prompts[-1] if self._prompts else None
        run, said = digest(self._body.run_id), digest(gist(newest.parsed) if newest else "")
        key = newest.id if newest else ""
        # An edit may keep the id that we gave, which alone does not tell it from the next edit.
        message = digest([key, self._body.revision, said] if key.startswith(STORED) else key)
        given = {id: [gist(each.parsed), each.error] for id, each in self._results.items()}
        answers = digest({id: repr(each) for id, each in self._resume.items()} | given)
        same_run, same_message = ledger.find(run=run), ledger.find(message=message)
        if same_message and same_message.content != said:
            raise HTTPException(409, "this message id has been used for another text")
        if same_run and same_run.content not in (said, answers):
            raise HTTPException(409, "this runId has been used for another request")

        earlier = same_run or same_message
        if newest and not earlier:
            fresh = self._prompt(Receipt(run, message, said), newest)
            if fresh := fresh or self._regenerate(Receipt(run, None, said), newest):
                return fresh
        is_answer = self._resume or any(each.role == "tool" for each in self._new)
        if is_answer or self._results.keys() & self._transcript.awaited.keys():
            known = ledger.find(content=answers) or same_run
            known = known or (None if self._resolves else same_message)  # it set them aside
            return self._answers(Receipt(run, None, answers), known)
        if earlier:
            return Repeat(latest=earlier == ledger.receipts[-1])
        if not (newest and self._thread.messages):
            raise HTTPException(422, "the request has no new user message, result or resume")
        return self._again(newest)

    def _prompt(self, receipt: Receipt, newest: Sent) -> Fresh | None:
        """A new prompt, perhaps in place of an old one; or `None` if the request has none."""
        transcript, prompts = self._transcript, [m for m in self._new if m.role == "user"]
        before = self._first_dropped_prompt()
        if newest is self._sent[-1] and newest.id == transcript.next_id:
            prompts = [newest]  # an edit that got only as far as its rewind
        elif not prompts and self._is_edited(newest):
            if not self._has_seen_every_request():
                raise HTTPException(409, MOVED_ON)
            prompts, before = [newest], transcript.prompts[newest.id]
        if not prompts:
            return None
        # The official client must answer every interrupt, even to go on without them.
        if self._resolves:
            raise HTTPException(422, "send a new message or resolve interrupts, not both")
        self._require_unedited(but=newest)
        parts = [part for each in prompts for part in self._parts(each)]
        if not any(not isinstance(part, str) or part.strip() for part in parts):
            raise HTTPException(422, "the newest user message is empty")
        if call_notes.is_from_engine(as_stored := UserMessage(parts)):
            raise HTTPException(422, "a user message cannot begin like a note of the engine")
        self._attachments.require_room(parts, self._thread.messages[:before])
        prompt = as_stored.text if all(isinstance(part, str) for part in parts) else parts
        if before is not None:
            return Fresh(receipt, Rewind(before, transcript.revision), prompt=prompt)
        unanswered = dict.fromkeys(transcript.awaited, Reject(UNANSWERED, by=self._user))
        return Fresh(receipt, None, unanswered | self._awaited_results(parts), prompt)

    def _answers(self, receipt: Receipt, earlier: Receipt | None) -> Fresh | Repeat:
        """Decisions and results. Of those that are sent again, some may not have been acted on."""
        if earlier and earlier == self._under_way:
            return Repeat(latest=True)
        self._require_unedited()
        approvals = (call for call in self._thread.pending if call.kind == "approval")
        pending = {interrupt_id(call): call.id for call in approvals}
        if not earlier and (unknown := self._resume.keys() - pending.keys()):
            raise HTTPException(
                409, f"interrupt {min(unknown)!r:.80} is not pending in this thread"
            )
        decisions = {pending[id]: each for id, each in self._resume.items() if id in pending}
        if decisions := decisions | self._awaited_results():
            return Fresh(receipt, decisions=decisions)
        if not earlier:
            raise HTTPException(409, "this call has had its result already")
        return Repeat(latest=earlier == self._ledger.receipts[-1])

    def _awaited_results(self, beside: Parts = ()) -> dict[str, Decision]:
        awaited = self._transcript.awaited
        ended = {each.call_id for each in self._thread.messages if each.role == "tool"}
        ended -= {call.id for call in self._thread.pending}
        new = {each.tool_call_id for each in self._new if each.role == "tool"}
        if unknown := (new & self._results.keys()) - awaited.keys() - ended:
            raise HTTPException(409, f"call {min(unknown)!r:.80} awaits no result from this client")
        results: dict[str, Decision] = {}
        for id in filter(awaited.__contains__, self._results):
            sent = self._results[id]
            parts = self._parts(sent)
            if sent.error and sent.error not in UserMessage(parts).text:
                parts = [*filter(None, parts), sent.error]
            beside = [*beside, *parts]
            is_text = all(isinstance(part, str) for part in parts)
            value = UserMessage(parts).text if is_text else parts
            results[id] = Result(value, is_error=sent.error is not None, by=self._user)
        if results:
            self._attachments.require_room(beside, self._thread.messages)
        return results

    def _regenerate(self, receipt: Receipt, newest: Sent) -> Fresh | None:
        """It is one if the client has heard all that follows a prompt, and leaves that out."""
        transcript = self._transcript
        if self._resolves or newest is not self._sent[-1] or not self._starts_at_the_beginning():
            return None
        if not transcript.shows_more_than(newest.id):
            return None
        # The first prompt alone is also how a client that sends only its newest tries again.
        last = self._thread.messages[-1]
        is_answered = last.role == "assistant" and not last.tool_calls
        if len(self._sent) == 1 and newest.id == transcript.last_prompt and not is_answered:
            return None
        if is_answered and not self._body.revision:
            raise HTTPException(409, "this is answered; to regenerate, send the last state back")
        if self._body.revision != transcript.revision:
            return None
        self._require_unedited()
        before = transcript.prompts[newest.id] + 1
        return Fresh(receipt, Rewind(before, transcript.revision))

    def _again(self, newest: Sent) -> Repeat:
        """Only messages of ours, as after a failure or a dropped connection."""
        transcript, last = self._transcript, self._sent[-1]
        self._require_unedited()
        is_current = self._body.revision == transcript.revision
        if is_current and last is not newest and transcript.shows_more_than(last.id):
            raise HTTPException(422, "to regenerate, end the messages with a user message")
        if newest.id != transcript.last_prompt:
            raise HTTPException(409, MOVED_ON)
        return Repeat(latest=True)

    def _first_dropped_prompt(self) -> int | None:
        """Where a client that knows all prompts has left some out, to put its own there."""
        if not (self._has_seen_every_request() and self._starts_at_the_beginning()):
            return None
        places = self._transcript.places
        kept = max(places.get(each.id, 0) for each in self._sent)
        return next((place for place in self._transcript.prompts.values() if place > kept), None)

    def _starts_at_the_beginning(self) -> bool:
        """A client that sends only its newest messages does not."""
        ids = [each.id for each in self._prompts if _is_ours(each)]
        return bool(ids) and ids == list(self._transcript.prompts)[: len(ids)]

    def _has_seen_every_request(self) -> bool:
        """It may have missed the end of the latest reply, as after Stop."""
        heard, now = self._body.revision, self._transcript.revision
        return heard.partition("/")[0] == now.partition("/")[0]

    def _is_edited(self, prompt: Sent) -> bool:
        is_known = prompt is self._sent[-1] and prompt.id in self._transcript.prompts
        return is_known and gist(prompt.parsed) != self._transcript.gist(prompt.id)

    def _require_unedited(self, but: Sent | None = None) -> None:
        """What differs in a stale client's copy is no edit."""
        for each in self._prompts if self._has_seen_every_request() else ():
            is_known = each is not but and each.id in self._transcript.prompts
            if is_known and gist(each.parsed) != self._transcript.gist(each.id):
                raise HTTPException(422, f"to edit {each.id!r}, send no messages after it")

    def _parts(self, message: Sent) -> Parts:
        message.require_plain()
        return self._attachments.read(message.parsed)


def _is_ours(message: Sent) -> bool:
    return message.id.startswith(STORED)
