"""Where a provider's requests go, and which key may go with them."""

import asyncio
import os
import re
from contextlib import suppress
from urllib.parse import SplitResult, urlsplit

from covo_fsm._support.callbacks import Source, fresh
from covo_fsm._support.credentials import header_value
from covo_fsm.errors import AuthenticationError, UsageError
from covo_fsm.providers.vendors import GENERIC, RESPONSES, VENDORS, vendor_of


def _split(url: str, source: str, default_path: str) -> SplitResult:
    try:
        parts = urlsplit(url.strip())
        port = parts.port
    except (ValueError, AttributeError):
        parts = port = None  # type: ignore[assignment]
    if parts is None or parts.scheme not in ("http", "https") or not parts.hostname:
        raise UsageError(f"{source} must be a URL such as http://localhost:8080/v1")
    if parts.username is not None:
        raise UsageError(f"{source} must hold no user or password; use api_key= or headers=")
    netloc = parts.netloc.lower()
    if (parts.scheme, port) in (("https", 443), ("http", 80)):
        netloc = netloc.rpartition(":")[0]
    return parts._replace(netloc=netloc, path=parts.path.rstrip("/") or default_path, fragment="")


class Endpoint:
    """An address, and its key."""

    def __init__(
        self, vendor_name: str, model: str, base_url: str | None, api_key: Source[str] | None
    ) -> None:
        self.vendor = vendor = vendor_of(vendor_name, model)
        parts = (
            self._home() if base_url is None else _split(base_url, "base_url", vendor.default_path)
        )
        if parts is None:
            raise UsageError(f"{vendor_name} needs an address: set {vendor.address_variable}")
        self._parts = parts
        self.address = parts._replace(query="").geturl()  # a query may hold a secret
        host = parts.hostname or ""
        owner = next((name for name, each in VENDORS.items() if re.fullmatch(each.hosts, host)), "")
        self.owner = vendor_of(owner, model) if owner else GENERIC  # whose host it is
        self.vendor_name = owner or vendor_name
        self.foreign_host = "" if owner else host
        self._needs_key = bool(owner or vendor.address_variable)
        self._key = self._from_environment() if api_key is None else api_key
        if not callable(self._key):
            self._key = header_value(self._key, "api_key")
        self._key_was_given = api_key is not None

    @property
    def protocol(self) -> str:
        """OpenAI's newer models take tools on Responses alone, but few other servers speak it."""
        # Azure's older addresses, which name a deployment, have no Responses.
        if self.vendor.responses and self.owner.responses and self.address.endswith("/v1"):
            return RESPONSES
        return self.vendor.protocol

    def _home(self) -> SplitResult | None:
        """The address that the environment's key belongs to. Read with the key: both may change."""
        vendor = self.vendor
        url = os.environ.get(vendor.url_variable or "", "").strip() or vendor.base_url
        url = url() if callable(url) else url
        source = vendor.url_variable or vendor.address_variable
        return _split(url, source, vendor.default_path) if url else None

    @property
    def _is_home(self) -> bool:
        home = self._home()
        return home is not None and home[:3] == self._parts[:3]

    def _from_environment(self) -> str:
        name = self.vendor.key_variable
        return header_value(os.environ.get(name, ""), name) if self._is_home else ""

    @property
    def key_hint(self) -> str:
        """What to do about a missing or refused key."""
        name = self.vendor.key_variable
        if self._key_was_given:
            return "check api_key="
        if self._is_home:
            return f"{'check' if self._key else 'set'} {name}, or pass api_key="
        return f"pass api_key=, since {name} is sent only to the address that it belongs to"

    async def key(self, required: bool, timeout: float) -> str:
        """One request's key. Only now is a missing one an error: an agent is built without it."""
        if callable(self._key):
            return await _ask(self._key, timeout)
        if not self._key and not self._key_was_given:
            self._key = self._from_environment()
        if not self._key and self._needs_key and required:
            raise AuthenticationError(f"no API key for {self.address}", hint=self.key_hint)
        return self._key

    def url(self, path: str, query: str = "") -> str:
        """The URL of a path under the address."""
        parts = self._parts
        query = "&".join(filter(None, (parts.query, query)))
        return parts._replace(path=parts.path + path, query=query).geturl()

    def secrets(self) -> list[str]:
        """What in the address must not appear in an error."""
        return [pair.partition("=")[2] for pair in self._parts.query.split("&")]


async def _ask(function: Source[str], seconds: float) -> str:
    limit = asyncio.timeout(seconds)
    try:
        async with limit:
            key = await fresh(function)
    except Exception as error:
        problem = (
            f"took over {seconds:g} s" if limit.expired() else f"raised {type(error).__name__}"
        )
    else:
        with suppress(UsageError):
            if key := header_value(key, "the key"):
                return key
        problem = "returned no key: it must return one line of ASCII text"
    # Raised out here, it has no link to the function's own error, which may quote a secret.
    raise AuthenticationError(
        f"the api_key function {problem}",
        retryable=limit.expired(),
        hint="call it yourself to see the details",
    )
