"""A conversation, the records that it is stored as, and the contract with a store."""

from covo_fsm.sessions.chat_form import from_chat_completions
from covo_fsm.sessions.history import open_calls
from covo_fsm.sessions.records import (
    CallRecord,
    CallState,
    HistoryRecord,
    InboxRecord,
    Job,
    JobsRecord,
    LimitsRecord,
    MemoryRecord,
    MessageRecord,
    ModelLimits,
    OpenCall,
    Record,
    StageRecord,
    StateChangeRecord,
    StateRecord,
    UsageRecord,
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
    "Job",
    "JobsRecord",
    "LimitsRecord",
    "MemoryRecord",
    "MessageRecord",
    "ModelLimits",
    "OpenCall",
    "Record",
    "StageRecord",
    "StateChangeRecord",
    "StateRecord",
    "UsageRecord",
    "attachment_notes",
    "clipped",
    "decode",
    "encode",
    "estimate_tokens",
    "export_session",
    "from_chat_completions",
    "import_session",
    "open_calls",
]
