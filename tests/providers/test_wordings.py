"""Failures as each vendor words them."""

import pytest

from covo_fsm import (
    Agent,
    AuthenticationError,
    ContextOverflow,
    ProviderError,
    RateLimitError,
    Refusal,
)
from tests.providers.dialects import DIALECTS
from tests.providers.mocks import OK, Mock, refuse, respond, sse


async def failure(answer, name="openai-chat"):
    _, model = DIALECTS[name].serving(answer)
    with pytest.raises(ProviderError) as caught:
        await Agent(model, max_retries=0).run("hi")
    return caught.value


OVERFLOWS = {
    "xAI": "This model's maximum prompt length is 131072 but the request contains 537812 tokens",
    "Bedrock": "Input is too long for requested model.",
    "LM Studio": "tokens to keep from the initial prompt is greater than the context length",
    "LM Studio, loaded": "the model is loaded with context length of only 4096 tokens",
    "Ollama": "prompt too long; exceeded max context length by 9 tokens",
    "Ollama, input": "the input length exceeds the context length",
    "vLLM": "The decoder prompt (length 9) is longer than the maximum model length of 8.",
    "Mistral": "Prompt contains 9 tokens, too large for model with 8 maximum context length",
    "Cerebras": "Please reduce the length of the messages or completion.",
    "Together": "The input (9 tokens) is longer than the model's context length (8 tokens).",
    "Together, sum": "`inputs` tokens + `max_new_tokens` must be <= 8193",
    "Kimi": "Your request exceeded model token limit: 8 (requested: 9)",
    "Copilot": "prompt token count of 9 exceeds the limit of 8",
    "MiniMax": "invalid params, context window exceeds limit",
    "Z.ai": "Prompt exceeds max length",
    "OpenRouter": "Input length 9 exceeds the maximum allowed input length of 8 tokens.",
    "OpenAI": "Your input exceeds the context window of this model",
    "Anthropic": "input length and `max_tokens` exceed context limit: 9 + 8 > 10",
    "llama.cpp": "the request exceeds the available context size, try increasing it",
}


@pytest.mark.parametrize("vendor", OVERFLOWS)
async def test_an_overflow_is_known_by_its_words(vendor):
    for answer in (refuse(400, OVERFLOWS[vendor]), sse({"error": OVERFLOWS[vendor]})):
        error = await failure(answer)
        assert (type(error), error.retryable) == (ContextOverflow, False)


@pytest.mark.parametrize("name", DIALECTS)
@pytest.mark.parametrize("body", [b"", b"<h1>413 Request Entity Too Large</h1>"])
async def test_a_413_from_anyone_is_an_overflow(name, body):
    assert type(await failure(respond(body, status=413), name)) is ContextOverflow


@pytest.mark.parametrize(
    ("answer", "kind", "retryable"),
    [
        (refuse(413, "Request too large on tokens per minute (TPM)"), RateLimitError, False),
        (refuse(429, "Too many input tokens, please wait"), RateLimitError, True),
        (sse({"error": "Rate limit: reduce the length of the messages"}), RateLimitError, True),
        (refuse(503, "ThrottlingException: Too many tokens: wait"), ProviderError, True),
        (refuse(400, "The number of tools exceeds the limit of 128"), ProviderError, False),
        (refuse(400, "Expected a string with maximum length 64"), ProviderError, False),
    ],
)
async def test_another_limit_is_no_overflow(answer, kind, retryable):
    error = await failure(answer)
    assert (type(error), error.retryable) == (kind, retryable)


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("Your credit balance is too low to access the Anthropic API.", RateLimitError),
        ("You have reached your specified workspace API usage limits.", RateLimitError),
        ("Billing hard limit has been reached", RateLimitError),
        ("Please enable billing on your project in Google AI Studio.", RateLimitError),
        ("Budget has been exceeded! Current cost: 9, Max budget: 8", RateLimitError),
        ("API key expired. Please renew the API key.", AuthenticationError),
        ("Incorrect API key provided", AuthenticationError),
        ("This organization has been disabled.", AuthenticationError),
        ("User location is not supported for the API use.", AuthenticationError),
        ("Invalid schema for function 'billing': 'api_key' is not an object", ProviderError),
    ],
)
async def test_trouble_with_the_account_is_not_taken_for_a_bad_request(message, kind):
    fields = {"message": message, "type": "invalid_request_error"}
    for answer in (refuse(400, **fields), sse({"error": fields})):
        error = await failure(answer)
        assert (type(error), error.retryable) == (kind, False)


async def test_a_passing_limit_that_speaks_of_billing_is_retried():
    assert (await failure(refuse(429, "Check your plan and billing details."))).retryable


def quota(period):
    violation = {"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel-FreeTier"}
    details = [
        {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [violation]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "31.5s"},
    ]
    return refuse(429, code=429, details=details)


async def test_googles_wait_is_waited_for(waits):
    await Agent(Mock(quota("Minute"), OK).model()).run("hi")
    assert waits == [31.5]


async def test_googles_daily_quota_is_not_retried():
    error = await failure(quota("Day"), "gemini")
    assert (type(error), error.retryable) == (RateLimitError, False)


def failed(code, message="no"):
    error = {"code": code, "message": message}
    return sse({"type": "response.failed", "response": {"error": error}, "error": error})


@pytest.mark.parametrize("name", ["openai-chat", "openai-responses"])
@pytest.mark.parametrize(
    "answer",
    [
        *map(failed, ["bio_policy", "misalignment_policy_violation", "content_filter"]),
        failed("image_content_policy_violation"),
        failed("invalid_prompt", "flagged as potentially violating our usage policy"),
        refuse(403, code="cyber_policy"),
        refuse(400, "Output blocked by content filtering policy", type="invalid_request_error"),
    ],
)
async def test_a_policy_block_goes_to_no_other_vendor(name, answer):
    (first, model), second = DIALECTS[name].serving(answer), Mock()
    with pytest.raises(Refusal):
        await Agent([model, second.model()]).run("hi")
    assert (len(first.requests), second.requests) == (1, [])


@pytest.mark.parametrize(
    "code",
    ["invalid_image", "image_too_large", "failed_to_download_image", "data_residency_mismatch"],
)
async def test_a_bad_request_within_a_stream_is_not_retried(code):
    error = await failure(failed(code), "openai-responses")
    assert (type(error), error.retryable) == (ProviderError, False)


@pytest.mark.parametrize(
    ("message", "fix"),
    [
        ("Function tools with reasoning_effort are not supported for gpt-5.6", "OpenAIResponses"),
        ("Function tools with reasoning_effort are not supported", "openai-responses:"),
        ("Your organization must be verified to generate reasoning summaries.", '"summary": None'),
        ("Schema is too complex for compilation.", "simplify output_type"),
        ("The compiled grammar is too large.", "simplify output_type"),
        ("function_declarations[0].name: Invalid function name.", "with a letter"),
        ("This model is only supported in v1/responses", "OpenAIResponses"),
        ("'max_tokens' is not supported. Use 'max_completion_tokens' instead.", "vendor="),
        ("Unsupported value: 'temperature' does not support 0.2", "leave temperature"),
        ("`temperature` is deprecated for this model.", "leave temperature"),
        ("This model does not support effort level 'xhigh'.", "reasoning_effort"),
        ("messages.1.content.0: Invalid `signature` in `thinking` block", "native"),
        ("Conversation roles must alternate user/assistant/user/assistant/...", "chat template"),
        ("gemma3:1b does not support tools", "can call tools"),
        ("Invalid model: mistral-lrage", "model's name"),
    ],
)
async def test_a_refusal_that_we_know_names_its_fix(message, fix):
    error = await failure(refuse(400, message))
    assert error.message == message
    assert fix in str(error).replace(message, "")
