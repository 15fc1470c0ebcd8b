"""Taking secrets out of what is written down. Logs, audits and traces share this."""

import re
from collections.abc import Iterable, Sequence, Sized
from functools import lru_cache, reduce
from itertools import accumulate
from typing import Any

from covo_fsm._support.credentials import MASK
from covo_fsm._support.json import dumps, parse_bounded
from covo_fsm._support.long_text import has_any, lowered, replaced
from covo_fsm.errors import UsageError

LONGEST_KEY = 200  # only the end of a key counts, and the cache must not hold whole documents

# A key is sensitive if it ends in one of these, whatever its case and separators.
SENSITIVE_KEYS = (
    *("password", "passwd", "pass_phrase", "pass_word", "secret", "token"),
    *("credential", "credentials", "pgpass", "sshpass", "dbpass"),
    *("api_key", "access_key", "private_key", "secret_key", "authorization", "cookie"),
    *("passwords", "pwd", "secrets", "api_keys", "cookies", "secret_key_base"),
    *("account_key", "signing_key", "encryption_key", "subscription_key"),
    *("master_key", "license_key", "auth_key", "ssh_key", "consumer_key", "service_role_key"),
    *("stripe_key", "openai_key", "anthropic_key"),
    *("card_number", "cvv", "ssn"),
)
# After one of these, "key" or "pass" names no secret.
ORDINARY = (
    *("sort", "primary", "foreign", "partition", "range", "hash", "row", "unique", "index"),
    *("cache", "object", "s3", "routing", "idempotency", "lookup", "group", "project", "issue"),
    *("public", "publishable", "first", "second", "last", "single", "boarding", "test", "tests"),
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
    ("@",): (  # a password with a slash in it, and the connection strings of Oracle and Go
        r"""(?P<kept>://[^\s:/@"\[]{0,200}+:(?!\d{1,5}\b)|\bjdbc:oracle:\w{1,9}:\w{1,99}/"""
        r"""|\w:(?=[^\s:@]{1,200}+@tcp\())[^\s"@]{1,200}+(?=@)"""
    ),
    ("hook", "telegram"): (  # whoever has such an address can post to it
        r"(?P<kept>hooks\.(?:slack|zapier)\.com/\w{1,20}/|api\.telegram\.org/bot"
        r"|discord(?:app)?\.com/api/(?:v\d\d?/)?webhooks/|\.office(?:365)?\.com/webhook(?:b2)?/)"
        r"[\w/@:%.-]++"
    ),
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

# Short words that name a secret only in some company. Each looks ahead, at its value.
_NO_VERDICT = r"""(?!(?i:true|false|null|none|yes|no|\d{1,3})(?![^\s,;})"'])|[{\[])"""
_RANDOM = r"(?=[A-Za-z_]{0,99}+\d)(?=[\d_]{0,99}+[A-Za-z])\w{16}"
_STAGE = r"(?:_?\d\d?|_(?:PROD|PRODUCTION|STAGING|DEV|LIVE|TEST|OLD|NEW))"
_SHORT_NAMES = {
    rf"(?<=[A-Z\d]_)(?:KEY|PASS|PW|AUTH|PAT|SALT){_STAGE}?": _NO_VERDICT,  # STRIPE_KEY
    rf"(?:PASSWORD|SECRET|TOKEN){_STAGE}": _NO_VERDICT,
    r"(?<![A-Za-z])(?:pass|PASS(?!:))|(?<=[a-z])Pass|(?<=_)pw": _NO_VERDICT,  # not "bypass"
    r"(?<=[a-z\d][_-])key|(?<=[a-z\d])Key": _RANDOM,
}
# Here and in `_OPTION`, the look at the first letters only saves time.
_SHORT_NAME = "(?=[KPAST][A-Zae]|key|pass|pw)(?i:{})(?:{})".format(
    "".join(f"(?<!{word}[-_ ])(?<!{word})" for word in ORDINARY),
    "|".join(
        rf"""(?:{name})(?=(?>{_GIVES}\\?["']?){then})""" for name, then in _SHORT_NAMES.items()
    ),
)
_SHORT_CLUES = ("key", "pass", "secret", "token", "_pw", "_auth", "_pat", "_salt")

# Options that take a password, in a command line or in the repr of a list of its words.
_GAP = r"""(?:[ =]|["'], ["'])"""
_LATER = r"""\b(?:\\\n|[^\n|;&]){0,300}? ["']?"""  # in the same command
_OPTIONS = (
    rf"(?<![\w-])(?:-s?[uU]{_GAP}?|--(?:user|proxy-user|auth){_GAP})"
    r"""(?=["']?+(?!\d++:\d++(?!\w))[\w.@$-]{0,200}+:(?!//))""",  # user:password, not uid:gid
    rf"--(?:\w{{1,20}}-)?pass(?:word)?{_GAP}(?!-)",
    rf"\b(?:mysql|mariadb)\w{{0,9}}{_LATER}-p(?!{_GAP})",
    rf"\b(?:sshpass|mongo\w{{0,9}}|(?:docker|podman|az){_GAP}login){_LATER}-p{_GAP}?",
    rf"\bredis-cli{_LATER}-a{_GAP}",
    rf"\bsqlcmd{_LATER}-P{_GAP}?",
)
_OPTION = re.compile(rf"""(?=[-msdpar])(?P<kept>{"|".join(_OPTIONS)})(?:{_QUOTED}|[^\s"']++)""")
_OPTION_CLUES = ("-u", "-su", "--auth", "-p", "redis-cli")


def _named_values(names: str) -> str:
    """`name: value` and its like, `--name value`, and `<name>value`."""
    option = rf"--[\w-]{{0,30}}?(?i:{names}) (?!-)"
    element = rf"<[\w:-]{{0,30}}?(?i:{names})>"
    return rf"(?P<kept>(?i:{names}){_GIVES}|{option}|(?P<tag>{element}))(?(tag)[^<]++|{_VALUE})"


def _any_of(names: Iterable[str]) -> str:
    """Grouped by their first letter, so that most places in a text are passed over quickly."""
    rests: dict[str, list[str]] = {}
    for name in names:
        rests.setdefault(name[0], []).append(name[1:])
    groups = "|".join(f"{first}(?:{'|'.join(each)})" for first, each in rests.items())
    return f"(?=[{''.join(rests)}])(?:{groups})"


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
        names = _any_of("[-_ ]?".join(map(re.escape, filter(None, parts))) for parts in words)
        shapes: dict[tuple[str, ...], str] = {
            **TOKEN_SHAPES,
            _OPTION_CLUES: _OPTION.pattern,
            tuple(parts[-1] for parts in words): _named_values(names),
            _SHORT_CLUES: rf"(?P<kept>{_SHORT_NAME}{_GIVES}){_VALUE}",
        }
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
            return list(map(self._under, names, _without_passwords(value)))
        if self._own and type(value) is int and self.text(str(value)) != str(value):
            return MASK
        return value

    def _under(self, key: object, value: Any) -> Any:
        if value is not None and (self.is_sensitive(key) or _is_short_name_of(key, value)):
            return MASK
        return self(value)

    def suspects(self, text: str) -> bool:
        """A quick look: `False` means that this text, or this JSON, holds nothing to redact."""
        return bool(self._own) or has_any(lowered(text), self._clues)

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
        lower = lowered(text)
        for clues, shape in self._shapes:
            if has_any(lower, clues):
                text = replaced(shape, rf"\g<kept>{MASK}" if shape.groupindex else MASK, text)
        return self._mask_own(text)

    def _mask_own(self, text: str) -> str:
        for pattern in self._own:
            pieces = (pattern.sub(lambda hit: hit[0] and MASK, p) for p in text.split(MASK))
            text = MASK.join(pieces)
        return text


def _is_short_name_of(key: object, value: object) -> bool:
    if not (isinstance(key, str) and isinstance(value, str | int)):
        return False
    key = key[-LONGEST_KEY:]
    if not any(map(key.lower().__contains__, _SHORT_CLUES)):
        return False
    found = re.search(_SHORT_NAME, f"{key}={value!s:.200}")
    return found is not None and found.end() == len(key)


def _without_passwords(items: Sequence[Any]) -> Sequence[Any]:
    """If the items are the words of a command, those that its options make secret are masked."""
    if not any(isinstance(item, str) and item.startswith("-") for item in items):
        return items
    words = [item if isinstance(item, str) else "?" for item in items]
    secrets = {found.end("kept") for found in _OPTION.finditer(" ".join(words))}
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    # A value that is joined to its option, as in "-pword", starts two characters in.
    return [
        MASK if start in secrets or (len(word) > 2 and start + 2 in secrets) else item
        for item, word, start in zip(items, words, starts, strict=False)
    ]


def _names_the_next(item: object, items: Sized) -> bool:
    """Whether an item is the name in a (name, value) pair, or an option in a command."""
    if not isinstance(item, str) or " " in item or "=" in item:
        return False
    return len(items) == 2 or item.startswith("--")
