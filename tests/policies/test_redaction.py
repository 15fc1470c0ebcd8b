import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covo_fsm import UsageError
from covo_fsm.policies import Redactor

SECRET = "Zq7hunter2Zq7"
MASK = "[REDACTED]"
redact = Redactor()

# "§" stands for the secret.
TEXTS = [
    "my password: § thanks",
    "**Password:** §",
    "export OPENAI_API_KEY=§",
    "PASSWORD=ab&§",
    "password => '§'",
    'password := "§"',
    r"password='it\'s §'",
    "KeyError({'password': b'§'})",
    "mysql --db-password § --verbose",
    "<wsse:Password>a §</wsse:Password>",
    "Server=x;Pwd=§;",
    "AccountName=a;AccountKey=§==",
    "Authorization: Bearer §",
    "Authorization: ApiKey §",
    'Authorization: Digest username="a", response="§"',
    "Cookie: theme=dark; session=§",
    "curl -H 'X-Api-Key: §'",
    "sent with bearer §",
    "postgres://user:§@db/app",
    "postgres://user:p@§@db/app",
    "https://aws:" + "x" * 1500 + "§@example.com/",
    "https://§§@example.com/repo",
    "https://example.com/?page=2&access_token=§",
    "https://example.com/?key=§",
    "https://example.com/?sv=1&sig=§",
    "https://example.com/?X-Amz-Signature=§",
    'body {"password": "a §"}',
    r"body {\"password\": \"a §\"}",
    r"body {\"password\": \"a\\\" §\"}",
    'body {"credentials": {"user": "}", "pw": "§"}}',
    'body {"token": [[[[[[["a"]], "§"]]]]]}',
    '{"password": "§',
    "Incorrect key provided: sk-proj-§.",
    "ghp_§§",
    "xoxb-1-§",
    "AIza§§§",
    "eyJhbGciOi.eyJzdWIiOi.§",
    "-----BEGIN RSA PRIVATE KEY-----\n§\n-----END RSA PRIVATE KEY-----",
    "-----BEGIN PRIVATE KEY-----\n§",
    "DB_PASS=§",
    "export STRIPE_KEY='a §'",
    "MAILGUN_KEY_2: §",
    "DB_PASSWORD_PROD=§",
    "DB_PASS=no-§",
    "ADMIN_PW=§",
    "REDISCLI_AUTH=§",
    "PGPASSWORD=§ psql",
    "SSHPASS=§",
    "smtp:\n  user: ada\n  pass: §",
    "login?user=ada&pass=§",
    "KeyError({'dbPass': '§'})",
    "trello_key = §§",
    "curl -u ada:§ https://example.com",
    "curl -su 'ada:a §' https://example.com",
    "curl -uada@example.com:§",
    "curl -u §: https://example.com",
    "curl --user ada:§",
    "curl --proxy-user=ada:§",
    "Command '['curl', '-u', 'ada:§']' returned non-zero exit status 7.",
    "Command '['mysql', '-p§']' returned non-zero exit status 1.",
    "Command '['tool', '--password', '§']' returned non-zero exit status 1.",
    "mysql -u root -p§ shop",
    "mysqldump -h db \\\n  -p'a §' shop",
    "sshpass -p § ssh host",
    "docker login -u ada -p § example.com",
    "redis-cli -h db -a §",
    "tool --db-pass §",
    "https://hooks.slack.com/services/T01/B02/§",
    "https://discord.com/api/webhooks/123/§",
    "https://shop.webhook.office.com/webhookb2/a-b@c-d/IncomingWebhook/§/e",
    "https://api.telegram.org/bot123:§/sendMessage",
    "postgres://user:a/§@db/app",
    "jdbc:oracle:thin:ada/§@db:1521/app",
    "ada:§@tcp(db:3306)/app",
]
DOCUMENTS = [
    '{"user": {"clientSecret": "§"}}',
    '{"api_keys": ["§"], "secrets": {"a": "§"}}',
    '{"sk-§": 1}',
    '{"password": "§", "password": null}',
    '{"a": "sk-§", "a": 1}',
    r'{"pass\u0077ord": "§"}',
    r'{"url": "redis:\/\/:§@db"}',
    r'{"body": "{\"token\": \"§\"}"}',
    '[["Authorization", "Basic §"]]',
    '["mysql", "--password", "§"]',
    '["mysql", "-h", "db", "-p§"]',
    '["curl", "-u", "ada:§"]',
    '{"env": {"DB_PASS": "§", "STRIPE_KEY": "§", "PGPASSWORD": "§"}}',
    '{"user": "ada", "pass": "§", "stripe_key": "§", "trelloKey": "§§"}',
    '[{"name": "DB_PASS", "value": "§"}]',
    '[{"name": "DB_PASSWORD", "value": "§"}]',
]


@pytest.mark.parametrize("text", TEXTS, ids=lambda text: text[:50])
def test_a_secret_in_text_is_masked(text):
    clean = redact(text.replace("§", SECRET))
    assert SECRET not in clean
    assert MASK in clean


@pytest.mark.parametrize("document", DOCUMENTS)
def test_a_secret_in_json_is_masked_and_json_stays_json(document):
    text = document.replace("§", SECRET)
    assert SECRET not in repr(json.loads(redact(text)))
    assert SECRET not in repr(redact(json.loads(text)))


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("a?token=abc&page=2", "a?token=§&page=2"),
        ("password=abc, user=ada", "password=§, user=ada"),
        ("card number: 4111 1111 1111 1111 ok", "card number: § ok"),
        ('curl -H "Cookie: a=1; b=2" example.com', 'curl -H "Cookie: §" example.com'),
        ("curl -u a:b example.com", "curl -u § example.com"),
        ("DB_PASS=a DB_HOST=b", "DB_PASS=§ DB_HOST=b"),
        ("Cookie: a=1\nHost: here", "Cookie: §\nHost: here"),
        (r"{\"secret\": \"a\", \"user\": 1}", r"{\"secret\": §, \"user\": 1}"),
        ("x {'secret': {'a': [1]}, 'user': 1}", "x {'secret': §, 'user': 1}"),
    ],
)
def test_what_surrounds_a_secret_stays(text, clean):
    assert redact(text) == clean.replace("§", MASK)


@pytest.mark.parametrize(
    "value",
    [
        {"input_tokens": 7, "max_tokens": 5, "token_count": 1, "password": None, 1: 2.5},
        '{ "input_tokens": 7.10, "at": "12:00" }',
        "max_tokens=5, input_tokens: 7",
        "I forgot my password, and the secret is that each token costs money.",
        "The bearer instrument is due.",
        "A risk-management task-oriented desk in Asia",
        "if token == other:",
        "http://localhost:8080?mail=a@example.com and ssh://git@example.com/a",
        ["reset my password", "please"],
        {"sort_key": "name", "PRIMARY_KEY": "id", "cacheKey": "a1" * 16, "key": "a1" * 16},
        {"pass": True, "bypass": "cache", "tests_pass": "all", "PASS": 12, "user_key": "name"},
        "sort_key=name primary_key: id CACHE_KEY=a1b2c3d4e5f6a7b8c9 PUBLIC_KEY=abc",
        'pass: true, "pass": false, pass=12 bypass=cache BYPASS=cache compass: north',
        "--- PASS: TestAdd, and in the second pass: nothing. USE_AUTH=true MY_PATH=/bin",
        "docker run -u 1000:1000 -p 80:80 app; date -u +%H:%M; git push -u origin a:b",
        "mysql -p shop; mkdir -pv a; mysql -P3306 --port=1; scan -u http://example.com",
        "https://example.com:8080/@ada and http://[::1]:80/@ada",
        ["mysql", "-p", "shop"],
    ],
)
def test_ordinary_data_is_unchanged(value):
    assert redact(value) == value


def test_own_patterns_and_keys_add_to_the_defaults():
    own = Redactor(patterns=[r"\d{11}", "[A-Z]{3}", "z*"], keys=["pin code"])
    data = {"pinCode": 1, "n": 12345678901, "t": "pin_code=7 ABC", "token": "x", "m": 5}
    assert own(data) == {
        **dict.fromkeys(["n", "token", "pinCode"], MASK),
        "t": f"pin_code={MASK} {MASK}",
        "m": 5,
    }
    assert json.loads(own('{"n": 12345678901}')) == {"n": MASK}


@pytest.mark.parametrize(
    "options", [{"patterns": "a"}, {"keys": "pin"}, {"patterns": ["("]}, {"keys": [""]}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError):
        Redactor(**options)


WORDS = st.lists(st.sampled_from([*"{}[]\"'\\:= \n@", "token", "://", "a"])).map("".join)
DATA = st.recursive(
    st.none() | st.integers(0, 9) | WORDS, lambda d: st.lists(d) | st.dictionaries(WORDS, d)
)


@given(DATA)
def test_any_data_under_a_sensitive_key_goes_and_the_original_is_untouched(data):
    value = [data, {"password": [data, SECRET]}, 0]
    before = copy.deepcopy(value)
    assert SECRET not in repr(redact(value))
    assert SECRET not in repr(json.loads(redact(json.dumps(value))))
    assert value == before


@pytest.mark.parametrize(
    "unit",
    [
        *("token=[", 'token=\\"', "://a:", "eyJaaaaa", "--token", "<token", "cookie:=", "["),
        *("mysql -P", "-u a", "a_key=", "A_KEY", "a:b/@"),
    ],
)
def test_a_secret_after_much_repetition_is_still_found(unit):
    assert SECRET not in redact(unit * 20_000 + f"\n sk-{SECRET}")
