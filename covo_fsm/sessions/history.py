"""A conversation that can be sent: one result for each call, right after it, in call order."""

from collections.abc import Iterable, Iterator, Sequence

from covo_fsm.errors import InvalidHistory
from covo_fsm.messages import AssistantMessage, Message, ToolCall, ToolResult, UserMessage


class History:
    """Messages in the order stored, and the same messages in the order a model is sent them.

    The two differ within a batch of results, which are stored as their calls finish.
    """

    __slots__ = ("_results", "call_ids", "for_model", "messages", "open_calls")

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self.messages: list[Message] = []
        self.for_model: list[Message] = []
        self.call_ids: set[str] = set()
        self.open_calls: dict[str, ToolCall] = {}
        self._results: dict[str, ToolResult | None] = {}
        for message in messages:
            self.append(message)

    def __copy__(self) -> "History":
        other = History()
        for name in self.__slots__:
            setattr(other, name, getattr(self, name).copy())
        return other

    def append(self, message: Message) -> None:
        """Add a message, or raise `InvalidHistory`."""
        if isinstance(message, ToolResult):
            self._add_result(message)
        elif isinstance(message, (UserMessage, AssistantMessage)):
            self.require_settled()
            if isinstance(message, AssistantMessage):
                self._open(message.tool_calls)
            self.for_model.append(message)
        else:
            raise InvalidHistory(f"item {len(self.messages)} is not a message: {message!r:.80}")
        self.messages.append(message)

    def require_settled(self) -> None:
        """Raise `InvalidHistory` if a call has no result."""
        if self.open_calls:
            raise InvalidHistory(f"tool call {next(iter(self.open_calls))!r} has no result")

    def _open(self, calls: tuple[ToolCall, ...]) -> None:
        for call in calls:
            if not call.id or call.id in self.call_ids:
                raise InvalidHistory(f"the tool call id {call.id!r} is empty or used twice")
            if not isinstance(call.arguments, dict):
                raise InvalidHistory(f"the arguments of tool call {call.id!r} are not a dict")
            self.call_ids.add(call.id)
            self.open_calls[call.id] = call
        self._results = dict.fromkeys(self.open_calls)

    def _add_result(self, result: ToolResult) -> None:
        if self.open_calls.pop(result.call_id, None) is None:
            raise InvalidHistory(f"the result for {result.call_id!r} follows no open tool call")
        self._results[result.call_id] = result
        if not self.open_calls:
            self.for_model += filter(None, self._results.values())


def open_calls(messages: Iterable[Message]) -> list[ToolCall]:
    """The calls that have no result yet. Raises `InvalidHistory`."""
    return list(History(messages).open_calls.values())


def last_results(messages: Sequence[Message]) -> Iterator[ToolResult]:
    """The results that some messages end in, the last first."""
    for message in reversed(messages):
        if not isinstance(message, ToolResult):
            return
        yield message


def sendable(messages: object) -> tuple[Message, ...]:
    """Check messages that user code made for a request, and put results in call order."""
    if not isinstance(messages, list | tuple):
        raise InvalidHistory(f"expected a list of messages, got {type(messages).__name__}")
    if not messages:
        raise InvalidHistory("a request needs at least one message")
    history = History(messages)
    history.require_settled()
    return tuple(history.for_model)
