"""One call's way past the flow and the rules: judged, counted, and at last remembered."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from covo_fsm._support.json import is_large, json_copy
from covo_fsm._support.threads import off_loop_if
from covo_fsm.errors import ApprovalRequired, Deny, InvalidArguments, UsageError
from covo_fsm.hooks.chain import Hook, Pair, run_guards
from covo_fsm.hooks.contexts import ToolContext
from covo_fsm.hooks.host import Host
from covo_fsm.messages import AssistantMessage, Message, ToolCall, ToolResult
from covo_fsm.rules.case import Case, Count, Memory, Outcome, RuleBroken
from covo_fsm.rules.declaring import Rule
from covo_fsm.rules.values import Reading, as_read
from covo_fsm.runtime.governor import Governor
from covo_fsm.runtime.outcomes import outcome_of
from covo_fsm.sessions.records import MemoryRecord, Record
from covo_fsm.tools.argument_forms import Arguments
from covo_fsm.tools.definition import Tool
from covo_fsm.tools.execution import Execution
from covo_fsm.tools.notes import without_edit

T = TypeVar("T")
News = Callable[[], Sequence[Record]]


def judge(context: ToolContext[Any]) -> Awaitable[None]:
    """The first guard of a governed call."""
    passage: Passage = context._passage
    return passage.judge()


def ask(context: ToolContext[Any]) -> None:
    """The last. A question waits for it, so that no one is asked about a call that is denied."""
    if question := context._passage.question:
        raise question


# The same for every call, so that a batch can tell when one guard asks about several.
FIRST, LAST = Pair("rules", (judge,), ()), Pair("rules", (ask,), ())


class Passage:
    """A call has one `Case` for each session that remembers for its rules; mostly, its own alone.

    Args:
        has_run_before: Whether an earlier run may have begun this call.
        save: Commits that the call starts, with where it is counted and the news of that.
    """

    def __init__(
        self,
        governor: Governor,
        context: ToolContext[Any],
        has_run_before: bool,
        save: Callable[[tuple[Count, ...], News], Awaitable[None]] | None = None,
    ) -> None:
        self.graph = governor.graph
        self.context = context
        self.question: ApprovalRequired | None = None
        self._host = host = context._host
        self._governor = governor
        self._has_run_before = has_run_before
        self._save = save or (lambda _, news: host.remember(news))
        self._execution: Execution | None = None
        self._arguments: Arguments | None = None  # as last judged
        self._read: Reading | None = None  # the same, as rules see them
        self._is_refused = False  # after middleware had changed them
        self._cases = {
            keeper: Case(rules, keeper.session.memory, context._record.counted)
            for keeper, rules in host.rulebooks.items()
            if context.name in rules.by_tool
        }
        self._news: dict[Host, Callable[[Reading | None], Memory]] = {}

    # Before the call

    def require_in_stage(self) -> None:
        """Raise `Deny` for a tool of the flow that the stage does not have."""
        graph, name, stage = self.graph, self.context.name, self.context.stage
        if graph is None or stage is None or name not in graph.tools:
            return
        for job in self._host.session.jobs.values():  # as if that call were still before this one
            if not job.is_settled and job.call.name in graph.leaving[stage]:
                raise Deny(f"{name} must wait for the result of {job.call.name}, which is running.")
        if name not in (names := [tool.name for tool in graph.offers[stage]]):
            instead = f" Beside your other tools, this stage has: {', '.join(names)}."
            raise Deny(f"{name} is not available in the stage {stage}.{instead if names else ''}")

    def guard(self, execution: Execution) -> None:
        """Become part of a valid call's guards."""
        self._execution = execution
        self.context._passage = self
        if self._cases or execution.guards or self._edge_guards():
            execution.guard_with(FIRST, LAST)
        if self._cases:
            execution.before_function = self._judge_again

    def _edge_guards(self) -> list[Hook]:
        return self.graph.guards(self.context.stage, self.context.name) if self.graph else []

    async def judge(self) -> None:
        """Ask the rules, and then the guards of the edges. Any `question` is left for later."""
        context, execution = self.context, self._execution
        assert execution is not None
        self.require_in_stage()
        self.question = None
        is_under_way = context._record.state == "paused"
        arguments = execution.shown, execution.values
        asks = await self._ask_rules(execution.tool, *arguments, not is_under_way)
        if asks and not context.approved:
            self.question = ApprovalRequired(" ".join(f"{r.name}: {r.reason}" for r in asks))
        for guard in () if is_under_way else self._edge_guards():
            try:
                await run_guards([Pair("flow", (guard,), ())], context, [])
            except ApprovalRequired as question:
                self.question = self.question or question

    async def _ask_rules(
        self, tool: Tool, data: Arguments, values: Arguments, may_refuse: bool
    ) -> list[Rule]:
        def value_of(name: str) -> object:
            keyword = tool.keyword_of(name)
            return values[keyword] if keyword in values else tool.value_of(name, data)

        self._arguments = data
        if not self._cases:
            return []
        self._read = read = await _as_read(tool, data, values)
        for keeper, case in self._cases.items():
            await self._heard_by(keeper, case.judge(read.call(), value_of, may_refuse))
        return [rule for case in self._cases.values() for rule in case.asks]

    async def _judge_again(self, data: Arguments, values: Arguments) -> None:
        if data == self._arguments and not self._is_refused:
            return
        approved = [rule for case in self._cases.values() for rule in case.asks]
        approved, self._is_refused = [] if self._is_refused else approved, True
        assert self._execution is not None
        try:
            for rule in await self._ask_rules(self._execution.tool, data, values, may_refuse=True):
                if rule not in approved:  # it is too late to ask
                    raise RuleBroken(rule)
            await self.count()
        except Exception as error:
            if not isinstance(error, Deny):  # middleware must not be able to hide it
                _stop(self._host, error)
            raise
        self._is_refused = False

    async def count(self) -> None:
        """Commit that the call starts, and count it. Raises `Deny` if a limit is used up by now."""
        keeps = self._has_run_before or bool(self._execution and self._execution.started)
        counts = {
            keeper: case.to_count | (case.counted if keeps else set())
            for keeper, case in self._cases.items()
        }

        def news(keeper: Host) -> Sequence[Record]:
            case = self._cases.get(keeper)
            return _records(case.at_start(counts[keeper])) if case else ()

        for keeper, case in self._cases.items():
            if keeper is not self._host:
                await keeper.remember(partial(news, keeper))
                case.counted = counts[keeper]
        everywhere = tuple(sorted({count for each in counts.values() for count in each}))
        await self._save(everywhere, partial(news, self._host))
        if self._host in counts:
            self._cases[self._host].counted = counts[self._host]

    # After the call

    def outcome(self) -> Outcome:
        """What came of the call, which has ended."""
        context, execution = self.context, self._execution
        tool = execution.tool if execution else self._governor.config.tools.get(context.name)
        return outcome_of(context, execution, self._has_run_before, self._is_refused, tool)

    async def conclude(self, text: str, outcome: Outcome) -> None:
        """Work out what the rules are to remember. Raises what one of their functions does."""
        if not self._cases:
            return
        if self._read is None:
            await self._recall(outcome)
        result = without_edit(text)[0] if outcome in ("returned", "false") else None
        # A job may have begun before the debt was made.
        may_pay = self.context.call_id not in self._host.session.jobs
        for keeper, case in self._cases.items():
            call = self._read._replace(result=result).call() if self._read else None
            self._news[keeper] = await self._heard_by(keeper, case.at_end(call, outcome, may_pay))

    async def _recall(self, outcome: Outcome) -> None:
        """Read a call that this run has not judged, as far as its tool still can."""
        if tool := self._governor.config.tools.get(self.context.name):
            with suppress(InvalidArguments):
                sent = self.context._call.arguments
                data, values = await off_loop_if(is_large(sent), partial(tool.parse_whole, sent))
                if outcome in ("returned", "false"):
                    await self._ask_rules(tool, data, values, may_refuse=False)
                else:
                    self._read = await _as_read(tool, data, values)

    def news(self, stored: Message) -> Sequence[Record]:
        """What the call's own session is to remember, given the result as stored."""
        return self._news_for(self._host, self._read.arguments if self._read else None, stored)

    def _news_for(
        self, keeper: Host, arguments: Arguments | None, result: Message | None
    ) -> Sequence[Record]:
        kept = None
        is_result = isinstance(result, ToolResult) and not result.is_error
        if self._read and arguments is not None and result and is_result:
            kept = self._read._replace(arguments=arguments, result=without_edit(result.text)[0])
        return _records(self._news[keeper](kept)) if keeper in self._news else ()

    async def tell_callers(self, stored: ToolResult) -> None:
        """Have the sessions of a sub-agent's callers remember the call."""
        for keeper, case in self._cases.items():
            if keeper is self._host or keeper.has_ended:
                continue
            arguments, result = None, None
            if case.keeps_result and self._read is not None and not stored.is_error:
                call = ToolCall(stored.call_id, stored.name, json_copy(self._read.arguments))
                reply: Any = await keeper.as_stored(AssistantMessage(tool_calls=[call]))
                arguments = reply and reply.tool_calls[0].arguments
                result = await keeper.as_stored(stored)
            await keeper.remember(partial(self._news_for, keeper, arguments, result))

    async def _heard_by(self, keeper: Host, work: Awaitable[T]) -> T:
        """A sub-agent's failure is only a result to its caller, who must hear of a faulty rule."""
        try:
            return await work
        except Exception as error:
            if keeper is not self._host and not isinstance(error, Deny):
                _stop(keeper, error)
            raise


def _as_read(tool: Tool, data: Arguments, values: Arguments) -> Awaitable[Reading]:
    return off_loop_if(is_large(data), partial(as_read, tool, data, values))


def _stop(host: Host, error: Exception) -> None:
    with suppress(UsageError):  # `invoke_tool` has no run, and its caller gets the error
        host.abort(error)


def _records(news: Memory) -> Sequence[Record]:
    return [MemoryRecord(dict(news))] if news else ()
