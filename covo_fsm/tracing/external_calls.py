"""Work done outside the loop, told as `custom` events of a run or of a tracing session."""

import threading
from abc import ABC, abstractmethod
from contextvars import ContextVar
from typing import Any, Protocol, Self

from attrs import asdict, fields_dict

from covo_fsm import AgentEvent, Lifecycle, RunContext, Usage, UsageError, current_run, status_of
from covo_fsm._support.json import json_copy
from covo_fsm.machine import describe

LLM_CALL, TOOL_CALL = "covo_fsm.llm_call", "covo_fsm.tool_call"

_SESSION: ContextVar["TracingSession | None"] = ContextVar("covo_fsm_tracing", default=None)


def usage_in(data: dict[str, Any]) -> Usage:
    """The tokens in the data of an `LLM_CALL` event. A count that was masked is 0."""
    given = data.get("usage")
    counts = given.items() if isinstance(given, dict) else ()
    return Usage(**{k: v for k, v in counts if k in fields_dict(Usage) and type(v) is int})


def open_session() -> "TracingSession | None":
    """The innermost tracing session that this task or thread has open."""
    session = _SESSION.get()
    while session is not None and session.ended:
        session = session.outer
    return session


class Recorder(ABC):
    """Tells of calls that the loop did not make."""

    @abstractmethod
    def _target(self) -> "RunContext[Any] | TracingSession": ...

    def record_llm(
        self,
        model: str,
        *,
        input: Any = None,
        output: Any = None,
        usage: Usage | None = None,
        duration: float | None = None,
        error: BaseException | str | None = None,
    ) -> None:
        """Tell of a model call that has just ended, after `duration` seconds.

        Its `input` and `output` are any JSON data, and `error` is why it failed. Its `usage` counts
        towards the run's.
        """
        target, usage = self._target(), usage or Usage()
        data = _call(model, duration, error)
        target.emit(LLM_CALL, data | {"input": input, "output": output, "usage": asdict(usage)})
        target.add_usage(usage)

    def record_tool(
        self,
        name: str,
        *,
        arguments: Any = None,
        result: Any = None,
        duration: float | None = None,
        error: BaseException | str | None = None,
    ) -> None:
        """Tell of a tool call that has just ended, after `duration` seconds.

        Its `arguments` and `result` are any JSON data, and `error` is why it failed.
        """
        data = _call(name, duration, error)
        self._target().emit(TOOL_CALL, data | {"arguments": arguments, "result": result})


def _call(name: str, duration: float | None, error: BaseException | str | None) -> dict[str, Any]:
    if not isinstance(name, str):
        raise UsageError(f"the name of a model or tool is text, not {name!r:.60}")
    if not (duration is None or (isinstance(duration, int | float) and duration >= 0)):
        raise UsageError(f"duration is a number of seconds, not {duration!r:.60}")
    text = describe(error) if isinstance(error, BaseException) else error
    return {"name": name, "duration": duration, "error": text}


class _Tracer(Protocol):
    """What a session needs of the tracer that made it."""

    def __call__(self, event: AgentEvent) -> None: ...
    def flush(self, run_id: str) -> None: ...
    async def aflush(self, run_id: str) -> None: ...


class TracingSession(Recorder):
    """A run with no turns, for work that no agent does. Any thread may use it.

    `with` or `async with` ends it, as failed if the block raises.
    """

    def __init__(self, tracer: _Tracer, session_id: str | None) -> None:
        if not isinstance(session_id, str | None):
            raise UsageError(f"a session id is text, not {session_id!r:.60}")
        self.within = current_run()
        self.outer = open_session()
        self.tracer = tracer
        self.session_id = session_id
        self._usage = Usage()
        self._lock = threading.RLock()
        self._lifecycle = Lifecycle(session_id=session_id)
        self._lifecycle.subscribe(tracer)
        self.run_id = self._lifecycle.run_id
        parent = self.outer if self.outer and self.outer.within is self.within else self.within
        self._lifecycle.emit("agent_start", {"parent_run_id": parent and parent.run_id})
        _SESSION.set(self)

    @property
    def ended(self) -> bool:
        """Whether the session has ended."""
        return self._lifecycle.state == "agent_end"

    def _target(self) -> Self:
        return self

    def emit(self, name: str, data: Any = None) -> None:
        """Emit a `custom` event with a JSON copy of `data`."""
        self._emit("custom", name=name, data=json_copy(data))

    def add_usage(self, usage: Usage) -> None:
        """Count tokens towards the session's total."""
        with self._lock:
            self._usage += usage

    def end(self, error: BaseException | None = None) -> None:
        """End the session, as failed if there is an `error`. Wait until it is in the file."""
        self._close(error)
        self.tracer.flush(self.run_id)

    def _close(self, error: BaseException | None) -> None:
        status = "completed" if error is None else status_of(error)
        self._emit("agent_end", status=status, error=describe(error), usage=self._usage)

    def _emit(self, type: str, **data: Any) -> None:
        with self._lock:
            if self.ended:
                raise UsageError("this tracing session has ended")
            self._lifecycle.emit(type, data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self.ended:
            self.end(error)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self.ended:
            self._close(error)
            await self.tracer.aflush(self.run_id)
