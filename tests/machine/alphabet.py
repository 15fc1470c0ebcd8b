"""A small alphabet of events, with two call ids, and short names to spell traces in."""

from covo_fsm import AssistantMessage, Lifecycle, ToolCall, TurnContext


def _end(status, ids=""):
    message = AssistantMessage("hi", tool_calls=[ToolCall(id, "add") for id in ids])
    return "message_end", {"status": status, "message": message}


ALPHABET = {
    "run": ("agent_start", {}),
    "/run": ("agent_end", {}),
    "turn": ("turn_start", {}),
    "aside": ("turn_start", {"turn": TurnContext(1, (), "title")}),
    "resume_ab": ("turn_start", {"turn": TurnContext(1, ("a", "b"))}),
    "resume_aa": ("turn_start", {"turn": TurnContext(1, ("a", "a"))}),
    "/turn": ("turn_end", {}),
    "message": ("message_start", {}),
    "delta": ("message_update", {}),
    "answer": _end("completed"),
    "ask_a": _end("completed", "a"),
    "ask_ab": _end("completed", "ab"),
    "ask_aa": _end("completed", "aa"),
    **{s: _end(s, "a") for s in ("failed", "rejected", "cancelled", "denied", "paused")},
    **{
        f"{name}_{id}": (type, {"call_id": id})
        for id in "ab"
        for name, type in {
            "start": "tool_execution_start",
            "update": "tool_execution_update",
            "end": "tool_execution_end",
            "skip": "tool_skipped",
        }.items()
    },
    "append": ("history_append", {}),
    "replace": ("history_replace", {}),
    "custom": ("custom", {}),
    "move": ("stage_change", {"source": "a", "dest": "b"}),
}


def after(trace):
    """A new `Lifecycle` that has emitted these names."""
    lifecycle = Lifecycle()
    for name in trace:
        lifecycle.emit(*ALPHABET[name])
    return lifecycle
