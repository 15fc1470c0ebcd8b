"""The table. From it come the loop, the hook phases, the nesting, trace checks and diagrams."""

from typing import Literal, NamedTuple

# A run nests agent > turn > message or tool. The states are flat all the same: the nesting is in
# which edges exist. A trigger emits the event of its own name, unless it is `silent`.
#
# An edge is taken in this order:
#   when      a rule of Position picks the edge; if none fits, the trigger is illegal
#   opens     the guards of these phases run; one that raises refuses the transition
#   writes    the journal is written, so that no one hears of what a crash could undo
#   dest      the state moves (None: it stays), and subscribers get the event
#   closes    the after-hooks of these phases run
#
# No closing edge has a guard, which is why a scope that has opened can always close.

State = Literal["idle", "agent", "turn", "message", "tool", "turn_end", "agent_end"]

# The scopes that are open in each state, outermost first.
SCOPES: dict[State, tuple[str, ...]] = {
    "idle": (),
    "agent": ("agent",),
    "turn": ("agent", "turn"),
    "message": ("agent", "turn", "message"),
    "tool": ("agent", "turn", "tool"),
    "turn_end": ("agent",),
    "agent_end": (),
}


class Phase(NamedTuple):
    """The name of a guard, and of the after-hook that is owed once that guard has returned."""

    guard: str
    callback: str | None = None


ANY_RUN = Phase("before_any_run", "after_any_run")
AGENT_RUN = Phase("before_agent_run", "after_agent_run")
TURN = Phase("before_turn", "after_turn")
MODEL_CALL = Phase("before_model_call", "after_model_call")
RESPONSE = Phase("check_response")
TOOL_BATCH = Phase("before_tool_batch", "after_tool_batch")
TOOL = Phase("before_tool", "after_tool")
PERSIST = Phase("before_message_persist", "after_message_persist")


class Row(NamedTuple):
    """The edges of one trigger from some states."""

    trigger: str
    sources: tuple[State, ...]
    dest: State | None = None
    when: str | None = None
    opens: tuple[Phase, ...] = ()
    writes: bool = False
    closes: tuple[Phase, ...] = ()
    silent: bool = False

    @property
    def guards(self) -> tuple[str, ...]:
        """The names of the before-hooks, in order."""
        return tuple(phase.guard for phase in self.opens)

    @property
    def callbacks(self) -> tuple[str, ...]:
        """The names of the after-hooks, in order."""
        return tuple(phase.callback for phase in self.closes if phase.callback)


# fmt: off
TABLE = (
    Row("agent_start", ("idle",), "agent", opens=(ANY_RUN, AGENT_RUN)),
    Row("turn_start", ("agent", "turn_end"), "turn", "takes_up_nothing", opens=(TURN,)),
    Row("turn_start", ("agent", "turn_end"), "tool", "takes_up_calls", opens=(TURN,)),

    Row("message_start", ("turn",), "message", "unanswered", opens=(MODEL_CALL,)),
    Row("message_update", ("message",)),
    Row("reply_accepted", ("message",), opens=(RESPONSE,), silent=True),
    Row("message_end", ("message",), "tool", "asks_for_tools", closes=(MODEL_CALL,)),
    Row("message_end", ("message",), "turn", "asks_for_nothing", closes=(MODEL_CALL,)),

    Row("batch_opens", ("tool",), opens=(TOOL_BATCH,), silent=True),
    Row("tool_execution_start", ("tool",), when="call_waits", opens=(TOOL,), writes=True),
    Row("tool_execution_update", ("tool",), when="call_runs"),
    Row("tool_execution_end", ("tool",), when="call_runs", closes=(TOOL,)),
    Row("tool_skipped", ("tool",), when="call_waits"),
    Row("batch_closes", ("tool",), when="calls_settled", closes=(TOOL_BATCH,), silent=True),

    Row("turn_end", ("turn", "tool"), "turn_end", "calls_settled", closes=(TURN,)),
    Row("agent_end", ("agent", "turn_end"), "agent_end", closes=(AGENT_RUN, ANY_RUN)),

    Row("history_append", ("agent", "turn", "tool", "turn_end"),
        opens=(PERSIST,), writes=True, closes=(PERSIST,)),
    Row("history_replace", ("agent", "turn", "turn_end"), writes=True),
    Row("stage_change", ("agent", "tool", "turn_end")),
    Row("custom", ("agent", "turn", "message", "tool", "turn_end")),
)
# fmt: on

PHASES = tuple(dict.fromkeys(phase for row in TABLE for phase in row.opens))
SILENT = frozenset(row.trigger for row in TABLE if row.silent)
