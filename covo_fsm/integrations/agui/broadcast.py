"""One detached run, translated once for any number of listeners."""

import asyncio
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
    RunCancelled,
    RunContext,
    RunDenied,
    SessionView,
    ToolExecutionUpdate,
    call_notes,
    current_run,
    public_view,
)
from covo_fsm._support.log import log
from covo_fsm.integrations.agui.ledger import Ledger, Receipt, confirm_prompt
from covo_fsm.integrations.agui.listener import Listener
from covo_fsm.integrations.agui.outbound import Disclosure, Ending, Transcript, encode, ending_of


class _AlreadyTaken(RunCancelled):
    """A twin of this request had its whole run between our look at the ledger and our start."""


class Broadcast:
    """Subscribes to a run that has not emitted yet, and puts its `receipt` on record."""

    _context: RunContext[Any]
    _transcript: Transcript

    def __init__(
        self, run: DetachedRun[Any], receipt: Receipt | None, thread: SessionView, shown: Disclosure
    ) -> None:
        self.run = run
        self.receipt = receipt
        self._thread = thread  # as it was before the run
        self._shown = shown
        self._listeners: list[Listener] = []
        self._synced = False  # whether listeners have been given the conversation
        self._state = ""
        self._draft: list[str] = []  # text that listeners have, and the history has not
        self._writing = False
        self._thought: str | None = None
        self._unsubscribe = run.subscribe(self._on_event)

    def add(self, listener: Listener) -> None:
        """Bring a listener up to now, however long the run has been going, and keep it there."""
        if self._synced:
            listener.send(self._transcript.snapshot())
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
        self._listeners = [*(each for each in self._listeners if not each.ended), listener]

    async def outcome(self) -> Ending:
        """Wait until the session is free, so that a client's next request finds it so."""
        try:
            result = await self.run.result()
        except _AlreadyTaken as twin:
            assert twin.result is not None
            return ending_of(twin.result.messages, twin.result.pending)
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
        return ending_of(result.messages, result.pending)

    def close(self, ending: Ending) -> None:
        """End every listener's stream."""
        self._unsubscribe()
        if not self._synced:  # refused before it began, so the client's message is taken back
            self._send(self._shown.conversation(self._thread))
        for listener in self._listeners:
            listener.end(ending)

    def _error(self, code: str, message: str, error: Exception) -> Ending:
        if "errors" in self._shown.include:
            message = f"{type(error).__name__}: {error}"
        return ui.RunErrorEvent(code=code, message=message)

    def _send(self, frame: str) -> None:
        for listener in self._listeners:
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
            self._transcript = Transcript(event.messages, self._typed, self._shown)
            self._sync()
        elif isinstance(event, ToolExecutionUpdate):
            view = public_view(event, self._shown.include)
            progress = {"toolCallId": view["call_id"], "data": view.get("data")}
            self._tell(ui.CustomEvent(name=view["type"], value=progress))
        elif isinstance(event, AgentEnd) and (self._draft or not self._synced):
            self._sync()
        self._tell(*_custom(event))
        state = self._shown.state(self.run.state, self._context.stage, self._context.state)
        if state != self._state:
            self._state = state
            self._send(state)

    def _begin(self) -> None:
        context = current_run()
        assert context is not None
        self._context, messages, receipt = context, context.messages, self.receipt
        ledger = Ledger(context.state, messages)
        # Only now is the session held, so only this look at the ledger is certain.
        if receipt and ledger.find(run=receipt.run, message=receipt.message or ""):
            context.stop(_AlreadyTaken("this request has been taken already"))
        elif receipt:
            ledger.enter(receipt, context.state, messages)
        self._typed = ledger.typed
        self._transcript = Transcript(messages, self._typed, self._shown)
        if context.entry != "prompt":  # or else the client's own message would vanish for a moment
            self._sync()

    def _sync(self) -> None:
        """Give listeners the stored conversation, which takes back any text that is not in it."""
        self._draft, self._synced = [], True
        self._send(self._transcript.snapshot())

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
        id = self._transcript.add(message)
        if call_notes.is_of_signal(message):
            return
        if message.role == "user":
            confirm_prompt(self._context.state)
            self._sync()
        elif message.role == "assistant" and "".join(self._draft) != message.text:
            self._sync()  # a persist hook has changed it
        elif message.role == "assistant":
            self._draft = []
            for call in self._transcript.public(id, message).tool_calls or ():
                self._tell(
                    ui.ToolCallStartEvent(
                        tool_call_id=call.id,
                        tool_call_name=call.function.name,
                        parent_message_id=id,
                    ),
                    ui.ToolCallArgsEvent(tool_call_id=call.id, delta=call.function.arguments),
                    ui.ToolCallEndEvent(tool_call_id=call.id),
                )
        elif self._synced:
            result = self._transcript.public(id, message)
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
