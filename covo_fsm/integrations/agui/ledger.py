"""Which requests a session has taken.

It is kept in `context.state`, which the engine commits together with the prompt or the decisions.
So every process that shares the store knows a request that is sent again.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from covo_fsm import Message, Prompt, UserMessage, call_notes
from covo_fsm.integrations.agui.content import gist_of

KEY = "ag_ui"
REMEMBERED = 200


def digest(data: object) -> str:
    """A short stand-in for JSON data, so that the ledger holds nothing that a hook would redact."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


class Receipt(NamedTuple):
    """Digests of a request: its run id, its message id if it is a prompt, and what it says."""

    run: str
    message: str | None
    content: str


class Ledger:
    """The latest `receipts`, and digests of the prompts that the user has `typed`."""

    def __init__(self, state: Mapping[str, Any], messages: Sequence[Message]) -> None:
        stored = state.get(KEY, {})
        self.receipts = [Receipt(*each) for each in stored.get("receipts", ())]
        self.typed: set[str] = set(stored.get("typed", ()))
        due = stored.get("prompt_due")
        prompts = (
            m for m in messages[due:] if m.role == "user" and not call_notes.is_from_engine(m)
        )
        if due is not None and not any(prompts):
            self.receipts.pop()  # a refusal or a crash came before its prompt was stored
        self.last_run = self.receipts[-1].run if self.receipts else ""

    def find(self, **wanted: str) -> Receipt | None:
        """The latest receipt that has one of these values."""
        for receipt in reversed(self.receipts):
            if any(getattr(receipt, name) == value for name, value in wanted.items()):
                return receipt
        return None

    def enter(
        self,
        receipt: Receipt,
        state: dict[str, Any],
        messages: Sequence[Message],
        prompt: Prompt | None = None,
    ) -> None:
        """Put a request on record. A prompt's counts only once the prompt is in the history."""
        self.receipts = [*self.receipts, receipt][-REMEMBERED:]
        self.typed &= {digest(gist_of(each.parts)) for each in messages if each.role == "user"}
        if prompt is None:
            self.last_run = receipt.run
        else:
            self.typed.add(digest(gist_of(UserMessage(prompt).parts)))
        state[KEY] = {
            "receipts": [list(each) for each in self.receipts],
            "typed": sorted(self.typed),
            "prompt_due": None if receipt.message is None else len(messages),
        }

    def confirm_prompt(self, state: dict[str, Any]) -> None:
        """The prompt is stored, so its receipt no longer hangs on a place in the history."""
        state.get(KEY, {}).pop("prompt_due", None)
        self.last_run = self.receipts[-1].run if self.receipts else ""
