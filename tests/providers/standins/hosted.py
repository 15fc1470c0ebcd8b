"""All the stand-ins, behind one mock transport that answers at the vendors' addresses."""

import json
import re

import httpx

from covo_fsm.providers.http import HttpProvider
from tests.providers.standins.anthropic_api import MESSAGES
from tests.providers.standins.gemini_api import GENERATE
from tests.providers.standins.openai_api import CHAT, RESPONSES
from tests.providers.standins.service import Asked, as_say

SERVICES = {
    r"/chat/completions$": CHAT,
    r"/responses$": RESPONSES,
    r"/messages$|:streamRawPredict$": MESSAGES,
    r":streamGenerateContent$": GENERATE,
}
ENVIRONMENT = {
    **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"], "a-key"),
    "AZURE_OPENAI_API_KEY": "a-key",
    "AZURE_OPENAI_ENDPOINT": "https://mine.openai.azure.com",
    "GOOGLE_OAUTH_ACCESS_TOKEN": "a-key",
    "GOOGLE_CLOUD_PROJECT": "mine",
    "GOOGLE_CLOUD_LOCATION": "global",
    "AWS_BEARER_TOKEN_BEDROCK": "a-key",
    "AWS_REGION": "us-east-1",
}


class Hosted:
    """Every provider that is made from now on talks to this, and opens no socket.

    The models say what is in `script`, and then "ok". A number there is the status of a failure.
    """

    def __init__(self, monkeypatch):
        self.script, self.asked, self.requests, self.refused = [], [], [], []
        client = httpx.AsyncClient(transport=httpx.MockTransport(self._answer))
        make = HttpProvider.__init__
        monkeypatch.setattr(
            HttpProvider, "__init__", lambda *a, **k: make(*a, **k | {"http_client": client})
        )
        for name, value in ENVIRONMENT.items():
            monkeypatch.setenv(name, value)

    @property
    def last(self):
        return self.asked[-1].body

    def _answer(self, request):
        body, path = json.loads(request.content), request.url.path
        [service] = [each for pattern, each in SERVICES.items() if re.search(pattern, path)]
        model = body.get("model") or path.rpartition("/")[2].partition(":")[0]
        model = re.sub(r"^(anthropic|openai)\.", "", model)  # as Bedrock names them
        self.asked.append(Asked(model, body, dict(request.headers), request.url.host))
        self.requests.append(request)
        if self.script and isinstance(self.script[0], int):
            return httpx.Response(self.script.pop(0), json={"error": {"message": "Overloaded"}})
        response = service.answer(self.asked[-1], self._next, len(self.asked))
        if response.status_code != 200:
            self.refused.append(response.json()["error"]["message"])
        return response

    def _next(self):
        return as_say(self.script.pop(0) if self.script else "ok")
