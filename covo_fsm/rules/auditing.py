"""Holding what has already happened against rules: a history, or the events of many sessions."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from typing import Any

from covo_fsm._support.credentials import MASK
from covo_fsm.errors import UsageError
from covo_fsm.hooks.contexts import CURRENT_RUN, RunContext
from covo_fsm.hooks.host import Host
from covo_fsm.machine import events as e
from covo_fsm.messages import AssistantMessage, Message, ToolResult
from covo_fsm.result import Approve
from covo_fsm.rules.case import Outcome
from covo_fsm.rules.declaring import Rule
from covo_fsm.rules.observer import Observer, Violation
from covo_fsm.rules.rulebook import Rulebook, listed_rules
from covo_fsm.sessions.session import Session
from covo_fsm.tools import notes
from covo_fsm.tools.collection import Tools
from covo_fsm.tools.definition import Tool


def audit(
    rules: Iterable[Rule],
    messages: Iterable[Message],
    *,
    tools: Iterable[Callable[..., Any]] = (),
    deps: Any = None,
) -> list[Violation]:
    """The calls in a conversation that broke a rule, in order. A refused call broke none.

    Args:
        rules: What should have held.
        messages: A whole history, as `agent.history` gives it.
        tools: The tools that the rules give by name alone. With a tool, a call's arguments are
            read as its function got them; without, as the model wrote them.
        deps: What the functions of the rules find as `current_run().deps`.

    Raises:
        InvalidHistory: The messages are no conversation.
        UsageError: A rule does not fit its tools.
    """
    rules = listed_rules(rules)
    context = copy_context()
    context.run(CURRENT_RUN.set, RunContext(Host(session := Session(messages), deps, 0)))
    observer = Observer(rules)
    context.run(_show_history, observer, session.history.messages, _tools_of(rules, tools))
    return context.run(observer.violations)


def _show_history(observer: Observer, history: Sequence[Message], known: dict[str, Tool]) -> None:
    results = {each.call_id: each for each in history if isinstance(each, ToolResult)}
    for message in history:
        if late := notes.late_result_in(message):
            observer.end(late.call_id, *_ending(late))
        elif message.role == "user":  # with a debt open, the run before it has failed
            observer.drop_debts()
        elif isinstance(message, AssistantMessage):
            if _is_answer(message):
                observer.answer()
            for call in message.tool_calls:
                result = results.get(call.id)
                if result is None or (ending := _ending(result))[0] == "nothing":
                    continue
                edited = notes.without_edit(result.text)[1]
                arguments = call.arguments if edited is None else edited
                approved = result.approved or result.decided_by is not None or edited is not None
                tool = known.get(call.name)
                observer.start(call.id, call.id, call.name, arguments, tool, approved)
                observer.end(call.id, *ending)


class EventAudit:
    """The same for events. A sub-agent's calls count in the session of its first caller.

    Attributes:
        calls: How many calls so far were of a tool that a rule names.
    """

    def __init__(self, rules: Iterable[Rule], tools: Iterable[Tool] = ()) -> None:
        self.calls = 0
        self._rules = listed_rules(rules)
        self._tools = _tools_of(self._rules, tools)
        self._named = {name for rule in self._rules for name in rule.tool_names}
        self._sessions: dict[str, Observer] = {}  # by the session's id, or its only run's
        self._runs: dict[str, _Run] = {}  # those under way
        self._found: list[tuple[str, Violation]] = []

    def see(self, event: e.AgentEvent) -> None:
        """Take the next event of a legal trace."""
        if isinstance(event, e.AgentStart):
            self._runs[event.run_id] = self._begin(event)
        run = self._runs[event.run_id]
        if isinstance(event, e.ToolExecutionStart):
            self.calls += event.name in self._named
            self._require_readable(event)
            approved, tool = event.call_id in run.approved, self._tools.get(event.name)
            key = run.key_of(event.call_id)
            if not (event.repeat and run.observer.has_settled(key)):
                run.observer.start(key, event.call_id, event.name, event.arguments, tool, approved)
        elif isinstance(event, e.ToolExecutionEnd):
            run.observer.end(run.key_of(event.call_id), *_ending_of(event))
        elif isinstance(event, e.HistoryAppend):  # the result of a deferred call has no other event
            result = notes.late_result_in(event.message) or event.message
            if isinstance(result, ToolResult):
                run.observer.end(run.key_of(result.call_id), *_ending(result))
        elif isinstance(event, e.MessageEnd) and run.is_first and event.status == "completed":
            if not event.aside and _is_answer(event.message):
                run.observer.answer()
        elif isinstance(event, e.AgentEnd):
            self._end(self._runs.pop(event.run_id), event)

    def _require_readable(self, start: e.ToolExecutionStart) -> None:
        """Masks are all alike, so a verdict on one would be a guess."""
        masked = {name for name, value in start.arguments.items() if MASK in str(value)}
        for rule in self._rules if masked else ():
            if start.name in rule.tool_names and rule.same in masked:
                raise UsageError(
                    f"the rule {rule.name} compares {rule.same}, which is masked in this trace: "
                    "audit the session's history, or trace with redact=False"
                )

    def _begin(self, start: e.AgentStart) -> "_Run":
        if caller := self._runs.get(start.parent_run_id or ""):
            return _Run(start, caller.observer, is_first=False)
        id = start.session_id or start.run_id
        if id not in self._sessions:
            self._sessions[id] = Observer(self._rules)
        return _Run(start, self._sessions[id], is_first=True)

    def _end(self, run: "_Run", end: e.AgentEnd) -> None:
        if not run.is_first:
            return
        if end.status in ("rejected", "failed"):
            run.observer.drop_debts()
        if end.session_id is None:
            self.close(end.run_id)
        elif end.run_id in self._sessions:  # it has paused, and was given a session for that
            self._sessions[end.session_id] = self._sessions.pop(end.run_id)

    def open(self, session_id: str, history: Sequence[Message]) -> None:
        """A session begins. The calls in its history, as in a fork's, count but are not judged."""
        self.close(session_id)
        if history:
            self._sessions[session_id] = observer = Observer(self._rules)
            _show_history(observer, history, self._tools)
            observer.excuse_all_so_far()

    def close(self, session_id: str) -> None:
        """This session is over. A later one with its id is another."""
        if observer := self._sessions.pop(session_id, None):
            self._found += ((session_id, each) for each in observer.violations())

    def violations(self) -> list[tuple[str, Violation]]:
        """Close every session, and give all that were found, each with its session or run."""
        for session_id in list(self._sessions):
            self.close(session_id)
        return self._found


class _Run:
    def __init__(self, start: e.AgentStart, observer: Observer, is_first: bool) -> None:
        self.observer = observer
        self.is_first = is_first
        self.approved = {
            id for id, each in (start.decisions or {}).items() if type(each) is Approve
        }
        self._scope = "" if is_first else start.session_id or start.run_id

    def key_of(self, call_id: str) -> object:
        """Each sub-agent has ids of its own."""
        return (self._scope, call_id) if self._scope else call_id


def _tools_of(rules: Iterable[Rule], given: Iterable[Callable[..., Any]]) -> dict[str, Tool]:
    tools = {tool.name: tool for tool in Tools(given)}
    has_all = bool(tools)
    for rule in rules:
        for each in rule.tools + rule.after:
            if each.tool is not None and each.name not in tools:
                (tools[each.name],) = Tools([each.tool])
        if has_all or tools.keys() >= set(rule.tool_names):
            Rulebook([rule]).check(tools.values())
    return tools


def _is_answer(message: AssistantMessage) -> bool:
    return not message.tool_calls and not message.unfinished


def _ending(result: ToolResult) -> tuple[Outcome, str]:
    text = notes.without_edit(result.text)[0]
    if result.is_error or result.in_doubt:
        return "unknown" if notes.leaves_doubt(result) else "nothing", text
    is_false = text == "false" if result.is_false is None else result.is_false
    return "false" if is_false else "returned", text


def _ending_of(end: e.ToolExecutionEnd) -> tuple[Outcome, str]:
    if end.result is not None:
        return _ending(end.result)
    return "returned" if end.status == "completed" else "unknown", ""
