"""The contract between the engine and a model provider."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any, Literal, Protocol, runtime_checkable

from attrs import asdict, define, evolve, field, frozen

from covo_fsm._support.json import json_copy, read_only
from covo_fsm.errors import UsageError
from covo_fsm.messages import Citation, Message, Native, Usage

DeltaKind = Literal["text", "thinking", "tool_call"]
FinishReason = Literal["stop", "length", "filter", "refusal", "pause", "malformed"]


def _read_only_copy(data: Mapping[str, Any]) -> dict[str, Any]:
    """All runs of an agent share its settings and schemas, so none may change them."""
    copy: dict[str, Any] = read_only(json_copy(data))
    return copy


@frozen(kw_only=True)
class ModelSettings:
    """Options of a model request. `None` leaves one to the provider.

    A setting that a model does not take is put in its terms, or left out with one warning.

    Args:
        temperature: How freely the model picks its words.
        top_p: The share of the likeliest words that it picks from.
        max_tokens: The most tokens in one reply, its thinking included.
        stop: Texts at which a reply ends.
        seed: Asks for the same reply to the same request.
        reasoning_effort: "none", "minimal", "low", "medium", "high", "xhigh" or "max".
        thinking_budget: The same, in tokens. 0 turns thinking off.
        cache: Whether to use Anthropic's prompt cache.
        tool_choice: "auto", "none", "required" or a tool's name.
        parallel_tool_calls: Whether one reply may have several calls.
        extra: Merged into the request body as it is. `None` in it removes a field.
    """

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] | list[str] | None = field(default=None, converter=read_only)
    seed: int | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    cache: bool | None = None
    tool_choice: str | None = None
    parallel_tool_calls: bool | None = None
    extra: Mapping[str, Any] = field(factory=dict, converter=_read_only_copy)

    def __attrs_post_init__(self) -> None:
        if isinstance(self.stop, str):
            raise UsageError(f"stop is a list of texts, such as [{self.stop!r}]")
        for name in ("temperature", "top_p", "max_tokens", "seed", "thinking_budget"):
            if not isinstance(value := getattr(self, name), int | float | None):
                raise UsageError(f"{name} is a number, not {value!r:.40}")
        if not isinstance(effort := self.reasoning_effort, str | None):
            raise UsageError(f'reasoning_effort is a word such as "low", not {effort!r:.40}')

    def overlay(self, other: "ModelSettings") -> "ModelSettings":
        """These settings, with those that `other` sets on top."""
        changes = asdict(other, recurse=False, filter=lambda _, value: value is not None)
        changes["extra"] = {**self.extra, **other.extra}
        return evolve(self, **changes)


@frozen
class ToolSpec:
    """A tool as the model sees it: a `name`, a `description`, and `parameters` as JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any] = field(converter=_read_only_copy)
    encoded: dict[str, Any] = field(factory=dict, init=False, eq=False, repr=False)


@frozen
class SearchSpec(ToolSpec):
    """Among a request's tools, it asks for the provider's own web search. It is no function.

    `allowed_domains` and `max_uses` are those of `WebSearch`.
    """

    allowed_domains: tuple[str, ...] | None = None
    max_uses: int | None = None


@frozen
class OutputSpec:
    """The JSON Schema, of an object, that the answer must fit; and a `name` for that `schema`."""

    name: str
    schema: dict[str, Any] = field(converter=_read_only_copy)
    encoded: dict[str, Any] = field(factory=dict, init=False, eq=False, repr=False)


@frozen
class ModelRequest:
    """One request to a model. To change it, make a copy with `attrs.evolve`.

    Attributes:
        messages: The conversation, as the model gets it.
        system_prompt: The whole of it, with what the stage and the extensions add.
        tools: Those on offer in this turn.
        settings: The agent's, with the stage's and the run's laid over them.
        output: What the answer must fit, unless it is plain text.
        reformatting: Whether the model has answered, and now only has to fit `output`.
        purpose: Of a hook's own request, such as "summary".
    """

    messages: tuple[Message, ...]
    system_prompt: str = ""
    tools: tuple[ToolSpec, ...] = ()
    settings: ModelSettings = ModelSettings()
    output: OutputSpec | None = None
    reformatting: bool = False
    purpose: str = ""

    @property
    def tool_choice(self) -> str | None:
        """The choice to send. One that forces a call lapses once it has a result to answer from."""
        choice = self.settings.tool_choice
        has_result = self.messages[-1].role == "tool"
        return None if not self.tools or (has_result and choice not in ("auto", "none")) else choice


@define
class Delta:
    """A piece of a reply. By its `kind`, `text` is text, thinking, or JSON of a call's arguments.

    Pieces of one call share an `index`. Its first piece gives the `call_id`, and any the `name`.
    """

    kind: DeltaKind
    text: str
    index: int = 0
    call_id: str = ""
    name: str = ""


@frozen
class Finish:
    """The end of a reply.

    Attributes:
        reason: Why it ended. The model is asked to correct a "malformed" reply.
        detail: The provider's own word for an unusual ending, or what is malformed.
        native: Becomes that of the `AssistantMessage`.
        response_id: As the provider reports it.
        model: As the provider reports it.
        citations: The web pages that the reply draws on.
    """

    reason: FinishReason = "stop"
    detail: str = ""
    native: Native | None = None
    response_id: str = ""
    model: str = ""
    citations: tuple[Citation, ...] = ()


ReplyItem = Delta | Usage | Finish


@runtime_checkable
class Provider(Protocol):
    """A model.

    It may also have a `name` for events; `async def aclose()`, which the agent calls as it closes;
    and `accept(message)`, which raises `UnsupportedContent` before such a message is stored. One
    that can search the web has `accept_search(search, functions)`, which raises `UsageError` if it
    cannot follow this `SearchSpec` beside these other tools. `price(usage)` gives the dollars for
    one request; without it, the price is looked up by `name` and any `vendor`. In a session, a call
    with no id gets a random one; or if `numbers_calls` is true, as for a test, the next in order.
    If `ignores_requests` is true, as for a recording, a failure is not answered with a shorter one.
    """

    def stream(self, request: ModelRequest) -> AsyncGenerator[ReplyItem, None]:
        """Yield the reply's pieces, its `Usage` (the last counts) and, if it ended, a `Finish`.

        Raise `ProviderError` if the `request` fails. The engine joins the pieces, and retries.
        """
        ...
