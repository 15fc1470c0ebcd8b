"""Model providers, and what it takes to write one."""

from typing import TYPE_CHECKING

from covo_fsm._support.lazy import lazy_names
from covo_fsm.model import (
    Delta,
    Finish,
    ModelRequest,
    OutputSpec,
    Provider,
    ReplyItem,
    SearchSpec,
    ToolSpec,
)

if TYPE_CHECKING:
    from covo_fsm.providers.anthropic import Anthropic
    from covo_fsm.providers.gemini import Gemini
    from covo_fsm.providers.openai_chat import OpenAIChat
    from covo_fsm.providers.openai_responses import OpenAIResponses
    from covo_fsm.tools.examples import example

__all__ = [
    "Anthropic",
    "Delta",
    "Finish",
    "Gemini",
    "ModelRequest",
    "OpenAIChat",
    "OpenAIResponses",
    "OutputSpec",
    "Provider",
    "ReplyItem",
    "SearchSpec",
    "ToolSpec",
    "example",
]

# A program loads only the protocols that it speaks.
__getattr__ = lazy_names(
    __name__,
    Anthropic=".anthropic",
    Gemini=".gemini",
    OpenAIChat=".openai_chat",
    OpenAIResponses=".openai_responses",
    example="covo_fsm.tools.examples",
)
