"""One detached run, translated once for any number of listeners."""

import asyncio
from collections.abc import Sequence
from typing import Any

from ag_ui import core as ui

from covo_fsm import (
    AgentEnd,
    AgentEvent,
    AgentStart,
    Custom,
    DetachedRun,
    HistoryAppend,
    HistoryReplace,
    Message,
    MessageEnd,
    MessageUpdate,
    PendingCall,
    RunCancelled,
    RunContext,
    RunDenied,
    SessionView,
    ToolExecutionStart,
    ToolExecutionUpdate,
    Tools,
    current_run,
    public_view,
)
from covo_fsm._support.log import log
from covo_fsm.integrations.agui.audience import Audience
from covo_fsm.integrations.agui.intent import Fresh
from covo_fsm.integrations.agui.ledger import Ledger
from covo_fsm.integrations.agui.listener import Listener
from covo_fsm.integrations.agui.outbound import (
    UNFINISHED,
    Ending,
    call_events,
    encode,
    ending_of,
    is_unfinished,
)
from covo_fsm.integrations.agui.transcript import Disclosure, Transcript, call_message


class _AlreadyTaken(RunCancelled):
    """A twin of this request had its whole run between our look at the ledger and our start."""


class Broadcast:
    """Subscribes to a run that has not emitted yet, and puts its `receipt` on record."""

    _context: RunContext[Any]
    _ledger: Ledger
    _transcript: Transcript

    def __init__(
        self,
        run: DetachedRun[Any],
        fresh: Fresh | None,
        thread: SessionView,
        shown: Disclosure,
        reconnect_within: float | None,
    ) -> None:
        self.run = run
        self.receipt = fresh.receipt if fresh else None
        self.audience = Audience(run, reconnect_within)
        self._prompt = fresh.prompt if fresh else None
        self._thread = thread  # as it was before the run
        self._shown = shown
        self._synced = False  # whether listeners have been given the conversation
        self._state = ""
        self._draft: list[str] = []  # text that listeners have, and the history has not
        self._writing = False
        self._thought: str | None = None
        self._unsubscribe = run.subscribe(self._on_event)

    def add(self, listener: Listener) -> None:
        """Bring a listener up to now, however long the run has been going, and keep it there."""
        if self._synced:
            listener.send(encode(self._transcript.snapshot()))
        if self._state:
            listener.send(self._state)
        events: list[ui.BaseEvent] = []
        self.run.subscribe(lambda snapshot: events.extend(_custom(snapshot)))()
        if self._thought:
            events += _thought_start(self._thought)
        if self._draft:
            events += [self._text_start(), self._text("".join(self._draft))]
            events += [] if self._writing else [self._text_end()]
        for event in events:
            listener.send(encode(event))
        self.audience.add(listener)

    async def outcome(self, tools: Tools) -> Ending:
        """Wait until the session is free, so that a client's next request finds it so."""
        try:
            result = await self.run.result()
        except _AlreadyTaken as twin:
            assert twin.result is not None
            return (
                UNFINISHED if is_unfinished(twin.result, tools) else self._ask(twin.result.pending)
            )
        except RunCancelled:
            return ui.RunFinishedCancelledOutcome()
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return ui.RunFinishedCancelledOutcome()  # it was the run's own task
        except RunDenied as denial:
            return self._error("denied", "The request was refused.", denial)
        except Exception as error:
            log.error("run %s failed", self.run.run_id, exc_info=error)
            return self._error("failed", "The run failed.", error)
        return self._ask(result.pending)

    def _ask(self, pending: Sequence[PendingCall]) -> Ending:
        """Show the calls that the browser is to answer."""
        shown, awaited = self._transcript.awaited, self._shown.browser_tools.awaited(pending)
        for call in awaited.values():
            if call.id not in shown:
                self._tell(*call_events(call_message(call.id, call.name, call.arguments)))
        self._transcript.awaited = awaited
        if shown.keys() - awaited.keys():  # a sub-agent's, whose result is in no message
            self._sync()
        return ending_of(pending, awaited)

    def close(self, ending: Ending) -> None:
        """End every listener's stream."""
        self._unsubscribe()
        self.audience.close()
        if not self._synced:  # refused before it began, so the client's message is taken back
            self._tell(Transcript.of(self._thread, self._shown).snapshot())
        for listener in self.audience.listeners:
            listener.end(ending)

    def _error(self, code: str, message: str, error: Exception) -> Ending:
        if "errors" in self._shown.include:
            message = f"{type(error).__name__}: {error}"
        return ui.RunErrorEvent(code=code, message=message)

    def _send(self, frame: str) -> None:
        for listener in self.audience.listeners:
            listener.send(frame)

    def _tell(self, *events: ui.BaseEvent) -> None:
        for event in events:
            self._send(encode(event))

    def _on_event(self, event: AgentEvent) -> None:
        if isinstance(event, MessageUpdate):
            self._on_update(event)
            return
        if event.seq is None:  # a snapshot: `add` gets each listener its own
            return
        if isinstance(event, AgentStart):
            self._begin()
        elif isinstance(event, MessageEnd):
            self._close_streams()
            if event.status != "completed" and self._draft:
                self._sync()
        elif isinstance(event, HistoryAppend):
            self._on_stored(event.message)
        elif isinstance(event, HistoryReplace):
            self._transcript = Transcript(event.messages, (), self._ledger, self._shown)
            self._sync()
        elif isinstance(event, ToolExecutionStart):
            self.audience.before_call()
        elif isinstance(event, ToolExecutionUpdate):
            view = public_view(event, self._shown.include)
            progress = {"toolCallId": view["call_id"], "data": view.get("data")}
            self._tell(ui.CustomEvent(name=view["type"], value=progress))
        elif isinstance(event, AgentEnd) and (self._draft or not self._synced):
            self._sync()
        self._tell(*_custom(event))
        context = self._context
        state = encode(self._transcript.state(self.run.state, context.stage, context.state))
        if state != self._state:
            self._state = state
            self._send(state)

    def _begin(self) -> None:
        context = current_run()
        assert context is not None
        self._context, messages, receipt = context, context.messages, self.receipt
        context.pass_down(guard=self.audience.before_sub_agents_call)
        self._ledger = ledger = Ledger(context.state, messages)
        self._transcript = Transcript(messages, self._thread.pending, ledger, self._shown)
        # Only now is the session held, so only this look at the ledger is certain.
        if receipt and receipt.message and ledger.find(run=receipt.run, message=receipt.message):
            context.stop(_AlreadyTaken("this request has been taken already"))
        elif receipt:
            ledger.enter(receipt, context.state, messages, self._prompt)
        if context.entry != "prompt":  # or else the client's own message would vanish for a moment
            self._sync()

    def _sync(self) -> None:
        """Give listeners the stored conversation, which takes back any text that is not in it."""
        self._draft, self._synced = [], True
        self._tell(self._transcript.snapshot())

    def _on_update(self, update: MessageUpdate) -> None:
        if not update.delta:
            return
        if update.kind == "text":  # all public, and once a token: it skips `public_view`
            if not self._writing:
                self._writing = True
                self._tell(self._text_start())
            self._draft.append(update.delta)
            self._tell(self._text(update.delta))
        elif update.kind == "thinking" and "thinking" in self._shown.include:
            if self._thought is None:
                self._thought = f"thinking:{update.run_id}-{update.seq}"
                self._tell(*_thought_start(self._thought))
            self._tell(
                ui.ReasoningMessageContentEvent(message_id=self._thought, delta=update.delta)
            )

    def _close_streams(self) -> None:
        if id := self._thought:
            self._tell(ui.ReasoningMessageEndEvent(message_id=id))
            self._tell(ui.ReasoningEndEvent(message_id=id))
        if self._writing:
            self._tell(self._text_end())
        self._thought, self._writing = None, False

    def _on_stored(self, message: Message) -> None:
        """Calls are told only now, so none is shown that a retry or a guard then takes back."""
        transcript = self._transcript
        id = transcript.add(message)
        if id in transcript.prompts:
            self._ledger.confirm_prompt(self._context.state)
            self._sync()
        elif message.role == "assistant":
            if message.citations or "".join(self._draft) != message.text:  # as a persist hook may
                self._sync()
            else:
                self._draft = []
                self._tell(*call_events(transcript.reply(id, message, with_calls=True)))
        elif not self._synced:
            return
        elif message.role == "user" or message.name in self._shown.browser_tools:
            self._sync()
        else:
            result = transcript.result(id, message)
            self._tell(
                ui.ToolCallResultEvent(
                    message_id=id,
                    tool_call_id=result.tool_call_id,
                    content=result.content,
                    metadata=result.metadata,
                )
            )

    def _text_start(self) -> ui.BaseEvent:
        return ui.TextMessageStartEvent(message_id=self._transcript.next_id, role="assistant")

    def _text(self, delta: str) -> ui.BaseEvent:
        return ui.TextMessageContentEvent(message_id=self._transcript.next_id, delta=delta)

    def _text_end(self) -> ui.BaseEvent:
        return ui.TextMessageEndEvent(message_id=self._transcript.next_id)


def _thought_start(id: str) -> list[ui.BaseEvent]:
    return [ui.ReasoningStartEvent(message_id=id), ui.ReasoningMessageStartEvent(message_id=id)]


def _custom(event: AgentEvent) -> list[ui.BaseEvent]:
    return [ui.CustomEvent(name=event.name, value=event.data)] if isinstance(event, Custom) else []
