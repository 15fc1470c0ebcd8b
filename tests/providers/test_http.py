"""The HTTP layer over real sockets: failures, limits, proxies and certificates."""

import asyncio
import base64
import gzip
import shutil
import ssl
import subprocess
from types import SimpleNamespace

import httpx
import pytest
import trustme

from covo_fsm import Agent, ProviderError, TransportError, UsageError
from covo_fsm.providers import OpenAIChat, connections
from tests.providers.mocks import KEY, OK, delta, piece, sse
from tests.providers.servers import closed_port, endless, raw, reply, stall, tunnel


async def ask(url, **options):
    async with Agent(OpenAIChat("m", base_url=url, api_key=KEY, **options)) as agent:
        return (await agent.run("hi")).output


async def test_a_refused_connection_names_the_address_and_the_fix(waits):
    with closed_port() as port, pytest.raises(TransportError, match=f"{port}/v1.*is running"):
        await ask(f"http://127.0.0.1:{port}/v1")
    assert len(waits) == 2


async def test_a_silent_server_meets_the_timeout(serve):
    with pytest.raises(TransportError, match="Timeout"):
        await ask(serve(stall(b"")).url, timeout=0.02)


async def test_a_response_cut_at_any_byte_is_retried(serve):
    body = sse(delta(content="a"))
    response = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%b" % (len(body), body)
    server = serve(*[each for at in range(len(response)) for each in (raw(response[:at]), OK)])
    assert {await ask(server.url) for _ in response} == {"ok"}
    assert len(server.requests) == 2 * len(response)


async def test_a_server_that_stays_open_after_done_does_not_hold_the_run(serve):
    assert await ask(serve(stall(OK)).url) == "ok"


async def test_a_compressed_reply_is_read(serve):
    assert await ask(serve(reply(gzip.compress(OK), 200, {"content-encoding": "gzip"})).url) == "ok"


@pytest.mark.parametrize("status", [301, 302, 307, 308])
@pytest.mark.parametrize("own_client", [False, True])
async def test_a_redirect_is_explained_and_not_followed(status, own_client, serve):
    elsewhere = serve(OK)
    server = serve(reply(b"", status, {"location": elsewhere.url}))
    async with httpx.AsyncClient(follow_redirects=True, verify=False) as client:
        with pytest.raises(ProviderError, match="redirects are not followed: set base_url"):
            await ask(server.url, http_client=client if own_client else None)
    assert (len(server.requests), elsewhere.requests) == (1, [])


@pytest.mark.parametrize(
    ("limit", "value", "answer"),
    [
        ("providers.sse.MAX_EVENT_BYTES", 50_000, endless(b"data: ", b"x" * 999)),
        ("providers.sse.MAX_EVENT_BYTES", 50_000, endless(b"", b"data: x\n" * 99)),
        ("providers.sse.MAX_EVENT_BYTES", 50_000, endless(b'{"choices": [', b"{},\n" * 99)),
        ("providers.reader.MAX_STREAM_BYTES", 50_000, endless(b"", sse({}) * 99)),
        ("runtime.reply.MAX_CHARACTERS", 5000, endless(b"", sse(delta(content="x" * 99)))),
        ("runtime.reply.MAX_PIECES", 500, endless(b"", sse(piece(None, " ", index=0)))),
        ("providers.calls.MAX_HELD", 50, endless(b"", sse(piece("add", '{"a":1}', id="x")))),
        ("runtime.reply.MAX_CALLS", 50, endless(b"", sse(piece("add", "{}")))),
        (
            "providers.openai_chat_reader.LONGEST_NAME",
            100,
            endless(sse(piece("a")), sse(piece("b"))),
        ),
    ],
)
async def test_an_endless_reply_meets_a_stated_limit(limit, value, answer, serve, monkeypatch):
    monkeypatch.setattr(f"covo_fsm.{limit}", value)
    server = serve(answer)
    with pytest.raises(ProviderError, match=rf"over the limit of .*\b{value}\b"):
        await ask(server.url)
    await asyncio.to_thread(server.wait_for_hang_up)
    assert len(server.requests) == 1


async def test_endless_content_meets_the_time_limit(serve, monkeypatch):
    monkeypatch.setattr("covo_fsm.providers.watchdog.LONGEST_REPLY", 0.1)
    with pytest.raises(ProviderError, match=r"over the limit of 0\.5 s"):
        await ask(serve(endless(b"", sse(delta(content="a")))).url, timeout=0.5)


async def test_an_endless_error_page_gives_its_status(serve):
    with pytest.raises(ProviderError, match="HTTP 400: xxx"):
        await ask(serve(endless(b"", b"x" * 9999, status=400)).url)


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
@pytest.mark.parametrize("scheme", ["http://", ""])
async def test_a_proxy_is_used(variable, scheme, serve, monkeypatch):
    server, proxy = serve(OK), serve(OK)
    monkeypatch.setenv(variable, f"{scheme}me:pw@127.0.0.1:{proxy.server_port}")
    assert await ask(server.url) == "ok"
    [request] = proxy.requests
    assert (request.path, server.requests) == (f"{server.url}/chat/completions", [])
    assert base64.b64decode(request.headers["proxy-authorization"].split()[1]) == b"me:pw"


@pytest.mark.parametrize(
    ("no_proxy", "direct"),
    [("127.0.0.1", 1), ("a.test, 127.0.0.1:{}", 1), ("*", 1), ("a.test", 0)],
)
async def test_no_proxy_is_honoured(no_proxy, direct, serve, monkeypatch):
    server, proxy = serve(OK), serve(OK)
    monkeypatch.setenv("HTTP_PROXY", proxy.address)
    monkeypatch.setenv("NO_PROXY", no_proxy.format(server.server_port))
    await ask(server.url)
    assert (len(server.requests), len(proxy.requests)) == (direct, 1 - direct)


@pytest.fixture
def secure(serve, monkeypatch, tmp_path):
    """A TLS server, whose authority `SSL_CERT_FILE` names."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return serve(OK, tls=context)


async def test_ssl_cert_file_is_trusted(secure):
    assert await ask(secure.url) == "ok"


@pytest.mark.parametrize("platform", ["linux", "darwin"])
async def test_the_systems_certificates_are_trusted(platform, secure, monkeypatch):
    # OpenSSL takes the system's file from the variable, which is hidden from us alone.
    monkeypatch.setattr("covo_fsm.providers.connections.os", SimpleNamespace(environ={}))
    monkeypatch.setattr("covo_fsm.providers.connections.sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(connections, "_ssl_context", connections._ssl_context.__wrapped__)
    assert await ask(secure.url) == "ok"
    *_, trust = connections.route_to(secure.url)
    assert type(trust).__module__.startswith("ssl" if platform == "linux" else "truststore")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
async def test_ssl_cert_dir_is_trusted(secure, monkeypatch, tmp_path):
    subprocess.run(["openssl", "rehash", tmp_path], check=True)
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    assert await ask(secure.url) == "ok"


async def test_plain_http_loads_no_certificates(serve, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
    assert await ask(serve(OK).url) == "ok"


async def test_an_unknown_certificate_is_refused_with_no_retry(secure, monkeypatch, waits):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(TransportError, match=r"CERTIFICATE_VERIFY_FAILED.*SSL_CERT_FILE"):
        await ask(secure.url)
    assert (secure.requests, waits) == ([], [])


async def test_an_https_proxy_tunnels_and_never_sees_the_key(secure, serve, monkeypatch):
    proxy = serve(tunnel(secure))
    monkeypatch.setenv("HTTPS_PROXY", proxy.address)
    assert await ask(secure.url) == "ok"
    [connect] = proxy.requests
    assert connect.path == f"127.0.0.1:{secure.server_port}"
    assert KEY not in str(connect.headers)


async def test_a_proxy_that_refuses_does_not_show_its_password(secure, serve, monkeypatch):
    proxy = serve(reply(b"", 407))
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter2@127.0.0.1:{proxy.server_port}")
    with pytest.raises(TransportError, match=r"ProxyError.*407") as caught:
        await ask(secure.url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("SSL_CERT_FILE", "missing.pem"),
        ("SSL_CERT_FILE", __file__),
        ("ALL_PROXY", "socks5://me:hunter2@127.0.0.1:{}"),
        ("HTTPS_PROXY", "http://me:hunter2@127.0.0.1:port"),
    ],
    ids=["no file", "no certificate", "socks", "no port"],
)
async def test_a_variable_that_cannot_work_is_named(variable, value, secure, monkeypatch):
    with closed_port() as port, pytest.raises(UsageError, match=variable) as caught:
        monkeypatch.setenv(variable, value.format(port))
        await ask(secure.url)
    assert "hunter2" not in str(caught.value)
