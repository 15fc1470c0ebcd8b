"""Taking secrets out of what is written down. The audit trail and the tracer share this."""

import re
from collections.abc import Iterable, Sized
from functools import lru_cache, reduce
from typing import Any

from covo_fsm._support.json import dumps, parse_bounded
from covo_fsm.errors import UsageError

MASK = "[REDACTED]"
LONGEST_KEY = 200  # only the end of a key counts, and the cache must not hold whole documents

# A key is sensitive if it ends in one of these, whatever its case and separators.
SENSITIVE_KEYS = (
    *(
        "password",
        "passwd",
        "pass_phrase",
        "pass_word",
        "secret",
        "token",
        "credential",
        "credentials",
    ),
    *("api_key", "access_key", "private_key", "secret_key", "authorization", "cookie"),
    *("passwords", "pwd", "secrets", "api_keys", "cookies", "secret_key_base"),
    *("account_key", "signing_key", "encryption_key", "subscription_key"),
    *("card_number", "cvv", "ssn"),
)
# Each shape comes with text that it must contain, which is far quicker to look for.
TOKEN_SHAPES = {
    ("sk-", "sk_", "rk_"): r"(?<![A-Za-z0-9])(?:sk[-_]|rk_(?:live|test)_)[\w-]{8,}",
    ("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "_pat_"): r"(?:gh[pousr]|github_pat)_\w{16,}",
    ("hf_", "glpat-", "xai-", "npm_"): r"\b(?:hf_|glpat-|xai-|npm_)[A-Za-z0-9-]{20,}",
    ("gsk_",): r"\bgsk_\w{16,}",
    ("xox",): r"xox[a-z]-[\w-]{8,}",
    ("akia", "asia"): r"A[KS]IA[0-9A-Z]{16}",
    ("aiza",): r"AIza[\w-]{30,}",
    ("eyj",): r"(?<![\w-])eyJ[\w-]{5,}+\.[\w-]{5,}+(?:\.[\w-]*)?",
    ("private key",): r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?s:.*?)(?:-----END [A-Z ]*-----|\Z)",
    ("bearer ",): r"(?P<kept>\b(?i:bearer) )(?![a-z]{8,15}(?![\w~+/=-]|\.\w))[\w.~+/=-]{8,}",
    ("://",): r'(?P<kept>://(?:[^\s:/@"]{0,200}+:(?!\d{1,5}[?#])|(?=[\w-]{20,}+@)))[^\s/"]+(?=@)',
    ("sig=", "signature=", "key="): r"""(?P<kept>[?&](?i:sig|key|[\w-]{0,9}signature)=)[^\s&"']+""",
    # These headers hold several words, or several cookies. A quote after "=" is part of one.
    ("authorization:", "cookie:"): (
        r"""(?P<kept>(?i:authorization|cookie): {0,8}+)"""
        r"""(?![{\[]|[bru]?["'])(?:="[^"\s]*+"|[^\r\n"'\\])++"""
    ),
}
# No form of value can fail once it has begun, which keeps the cost linear.
_QUOTED = r"""\\"(?:[^\\\n]|\\[^"\\]|\\\\\\?.)*+(?:\\")?|"(?:\\.|[^"\n])*+"?|'(?:\\.|[^'\n])*+'?"""
_BRACKETED = reduce(
    lambda inner, _: rf"[{{\[](?:{_QUOTED}|[^{{}}\[\]]|{inner})*+[}}\]]?",
    range(4),
    r"[{\[](?s:.*)",  # any deeper, and the rest of the text goes
)
_BARE = r"""(?:[^\s,;&"'}]|[,;&](?![\s"']|\Z|[\w.-]{1,40}+[=:]))++"""
_LEAD = r"(?i:bearer |basic |token )|(?:\d{4,6} ){2,4}(?=\d)"  # a scheme, or most of a card number
_VALUE = rf"(?:[bru]?(?:{_QUOTED})|{_BRACKETED}(?:\w{_BARE})?|(?:{_LEAD})?{_BARE})"
_GIVES = r"""\\{0,3}["'*]{0,2}[ \t]{0,8}(?:=>|:=|:(?:\*\*)?|=(?!= ))[ \t]{0,8}"""


def _named_values(names: str) -> str:
    """`name: value` and its like, `--name value`, and `<name>value`."""
    option = rf"--[\w-]{{0,30}}?(?i:{names}) (?!-)"
    element = rf"<[\w:-]{{0,30}}?(?i:{names})>"
    return rf"(?P<kept>(?i:{names}){_GIVES}|{option}|(?P<tag>{element}))(?(tag)[^<]++|{_VALUE})"


def _letters(key: str) -> str:
    return re.sub(r"[\W_]", "", key).lower()


class Redactor:
    """Masks the values of sensitive keys, common token shapes, and your own `patterns`.

    It knows shapes, not meanings: a secret in plain prose passes unless a pattern matches it.
    """

    def __init__(
        self, patterns: Iterable[str | re.Pattern[str]] = (), keys: Iterable[str] = ()
    ) -> None:
        if isinstance(patterns, str) or isinstance(keys, str):
            raise UsageError("patterns and keys are lists")
        try:
            self._own = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise UsageError(f"{error.pattern!r} is no regular expression: {error}") from None
        words = [re.split(r"[\W_]+", key.lower()) for key in (*SENSITIVE_KEYS, *keys)]
        endings = tuple("".join(parts) for parts in words)
        if not all(endings):
            raise UsageError("each of keys needs a letter or a digit")
        self._ends_sensitively = lru_cache(4096)(lambda key: _letters(key).endswith(endings))
        names = "|".join("[-_ ]?".join(map(re.escape, parts)) for parts in words)
        shapes = {**TOKEN_SHAPES, tuple(parts[-1] for parts in words): _named_values(names)}
        self._shapes = [(clues, re.compile(shape)) for clues, shape in shapes.items()]
        # JSON's escapes can hide any of the others.
        self._clues = {"\\u00", "\\/"}.union(*shapes)

    def is_sensitive(self, key: object) -> bool:
        """Whether the value of this key is masked."""
        return isinstance(key, str) and self._ends_sensitively(key[-LONGEST_KEY:])

    def __call__(self, value: Any) -> Any:
        """A redacted copy of JSON data."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            name = value.get("name", value.get("key"))  # as in a list of headers or variables
            return {
                self(key): self._under(name if key == "value" else key, item)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            names = (item if _names_the_next(item, value) else None for item in (None, *value))
            return list(map(self._under, names, value))
        if self._own and type(value) is int and self.text(str(value)) != str(value):
            return MASK
        return value

    def _under(self, key: object, value: Any) -> Any:
        return MASK if value is not None and self.is_sensitive(key) else self(value)

    def suspects(self, text: str) -> bool:
        """A quick look: `False` means that this text, or this JSON, holds nothing to redact."""
        return bool(self._own) or any(map(text.lower().__contains__, self._clues))

    def text(self, text: str) -> str:
        """Redacted text. Text that is JSON stays JSON."""
        if not self.suspects(text):
            return text
        if text.startswith(("{", "[")):
            try:
                data = parse_bounded(text)
            except ValueError:
                pass
            else:
                clean = self(data)
                written = dumps(clean).decode()
                # With fewer colons, a repeated key has hidden a value from the parser.
                same = clean == data and written.count(":") == text.count(":")
                return self._mask_own(text if same else written)
        lowered = text.lower()
        for clues, shape in self._shapes:
            if any(map(lowered.__contains__, clues)):
                text = shape.sub(rf"\g<kept>{MASK}" if shape.groupindex else MASK, text)
        return self._mask_own(text)

    def _mask_own(self, text: str) -> str:
        for pattern in self._own:
            pieces = (pattern.sub(lambda hit: hit[0] and MASK, p) for p in text.split(MASK))
            text = MASK.join(pieces)
        return text


def _names_the_next(item: object, items: Sized) -> bool:
    """Whether an item is the name in a (name, value) pair, or an option in a command."""
    if not isinstance(item, str) or " " in item or "=" in item:
        return False
    return len(items) == 2 or item.startswith("--")
