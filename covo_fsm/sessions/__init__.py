"""A conversation, the records that it is stored as, and the contract with a store."""

from covo_fsm.sessions.history import open_calls
from covo_fsm.sessions.records import (
    CallRecord,
    CallState,
    HistoryRecord,
    InboxRecord,
    LimitsRecord,
    MemoryRecord,
    MessageRecord,
    ModelLimits,
    OpenCall,
    Record,
    StageRecord,
    StateChangeRecord,
    StateRecord,
    decode,
    encode,
)
from covo_fsm.sessions.shortening import attachment_notes, clipped, estimate_tokens
from covo_fsm.sessions.state import Change
from covo_fsm.sessions.transfer import export_session, import_session

__all__ = [
    "CallRecord",
    "CallState",
    "Change",
    "HistoryRecord",
    "InboxRecord",
    "LimitsRecord",
    "MemoryRecord",
    "MessageRecord",
    "ModelLimits",
    "OpenCall",
    "Record",
    "StageRecord",
    "StateChangeRecord",
    "StateRecord",
    "attachment_notes",
    "clipped",
    "decode",
    "encode",
    "estimate_tokens",
    "export_session",
    "import_session",
    "open_calls",
]
