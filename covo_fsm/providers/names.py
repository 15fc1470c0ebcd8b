"""From a model string, such as "openai:gpt-6-luna", to its provider."""

from typing import Any

from covo_fsm import providers
from covo_fsm.errors import UsageError
from covo_fsm.model import Provider

CLASS_NAMES = {  # by protocol
    "openai-chat": "OpenAIChat",
    "openai-responses": "OpenAIResponses",
    "anthropic": "Anthropic",
    "gemini": "Gemini",
}


def resolve(model: Provider | str) -> Provider:
    """A provider, given one or a string of the form "vendor:model"."""
    if not isinstance(model, str):
        if isinstance(model, type) or not hasattr(model, "stream"):
            raise UsageError(
                f'a model is a Provider, or a string like "openai:gpt-6-luna": {model!r:.60}'
            )
        return model
    from covo_fsm.providers.endpoint import Endpoint
    from covo_fsm.providers.vendors import VENDORS

    vendor, _, name = model.partition(":")
    if vendor not in VENDORS or not name:
        raise UsageError(
            f'unknown model {model!r}: write "VENDOR:MODEL", like "openai:gpt-6-luna". '
            f"The vendors: {', '.join(VENDORS)}. For another server, use "
            "OpenAIChat(MODEL, base_url=...)"
        )
    protocol = Endpoint(vendor, name, None, "").protocol
    cls = getattr(providers, CLASS_NAMES[protocol])
    is_default = vendor in (cls.default_vendor, protocol)
    provider: Provider = cls(name, vendor=None if is_default else vendor)
    return provider


def resolve_all(model: Any) -> tuple[Provider, ...]:
    """The same for one model, a list of them, or `None`."""
    listed = model if isinstance(model, list | tuple) else [model]
    return () if model is None else tuple(map(resolve, listed))
