"""The providers, and the model strings that name them."""

from covo_fsm.errors import UsageError
from covo_fsm.model import Provider
from covo_fsm.providers.anthropic import AnthropicWire
from covo_fsm.providers.endpoint import Endpoint
from covo_fsm.providers.gemini import GeminiWire
from covo_fsm.providers.http import HttpProvider
from covo_fsm.providers.openai_chat import ChatWire
from covo_fsm.providers.openai_responses import ResponsesWire
from covo_fsm.providers.vendors import RESPONSES, VENDORS


class OpenAIChat(HttpProvider):
    """OpenAI's Chat Completions API, or any server that speaks it."""

    wire_class = ChatWire
    default_vendor = "openai"


class OpenAIResponses(HttpProvider):
    """OpenAI's Responses API, or any server that speaks it."""

    wire_class = ResponsesWire
    default_vendor = "openai-responses"


class Anthropic(HttpProvider):
    """Anthropic's Messages API, or any server that speaks it."""

    wire_class = AnthropicWire
    default_vendor = "anthropic"


class Gemini(HttpProvider):
    """Google's Gemini API, or Gemini on Vertex AI."""

    wire_class = GeminiWire
    default_vendor = "gemini"


PROVIDERS = {cls.wire_class.name: cls for cls in (OpenAIChat, OpenAIResponses, Anthropic, Gemini)}


def resolve(model: Provider | str) -> Provider:
    """A provider, given one or a string of the form "vendor:model"."""
    if not isinstance(model, str):
        if isinstance(model, type) or not hasattr(model, "stream"):
            raise UsageError(
                f'a model is a Provider, or a string like "openai:gpt-6-luna": {model!r:.60}'
            )
        return model
    vendor, _, name = model.partition(":")
    if vendor not in VENDORS or not name:
        raise UsageError(
            f'unknown model {model!r}: write "VENDOR:MODEL", like "openai:gpt-6-luna". '
            f"The vendors: {', '.join(VENDORS)}. For another server, use "
            "OpenAIChat(MODEL, base_url=...)"
        )
    provider = PROVIDERS[_protocol(Endpoint(vendor, name, None, ""))]
    is_default = vendor in (provider.default_vendor, provider.wire_class.name)
    return provider(name, vendor=None if is_default else vendor)


def _protocol(endpoint: Endpoint) -> str:
    """OpenAI's newer models take tools on Responses alone, but few other servers speak it."""
    # Azure's older addresses, which name a deployment, have no Responses.
    if endpoint.vendor.responses and endpoint.owner.responses and endpoint.address.endswith("/v1"):
        return RESPONSES
    return endpoint.vendor.protocol
