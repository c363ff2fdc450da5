import asyncio
import base64
import gzip
import logging
import socket
import ssl
import threading
import tracemalloc

import pytest

from mistral_serve import ChatRequest, InvalidRequest, Settings
from mistral_serve.documents import download, fetch
from mistral_serve.documents.data_urls import data_url
from tests.documents.host import hosting

BODY = bytes(range(256)) * 4


def request_for(*urls):
    parts = [{"type": "image_url", "image_url": url} for url in urls]
    return ChatRequest(messages=[{"role": "system", "content": "Hi"}, {"role": "user", "content": ["Look", *parts]}])


def get(*urls, **settings):
    settings = Settings(**{"allow_private_image_hosts": True, "image_fetch_seconds": 60, **settings})
    return asyncio.run(fetch.fetch_files(request_for(*urls), settings))


def refusal(*urls, **settings):
    with pytest.raises(InvalidRequest) as caught:
        get(*urls, **settings)
    return str(caught.value)


@pytest.fixture
def resolve_to(monkeypatch):
    """Stands in for DNS: each lookup of images.test gives the next list of loopback addresses."""
    real, answers = socket.getaddrinfo, []

    def lookup(name, *arguments, **options):
        if name not in ("images.test", b"images.test"):
            return real(name, *arguments, **options)
        answer = answers.pop(0)
        addresses = answer() if callable(answer) else answer
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, 0)) for address in addresses]

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    return answers.append


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "127.8.8.8", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.7.7", "100.64.0.1"),
        *("224.0.0.1", "255.255.255.255", "198.18.0.1", "::", "::1", "fe80::1%eth0", "fd00::1", "ff0e::1"),
        *("::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "2001:0:a00:1::"),
    ],
)
def test_the_address_rule_refuses_all_that_is_not_public(address):
    assert not download.may_connect([address], Settings())
    assert not download.may_connect(["8.8.8.8", address], Settings())
    assert download.may_connect([address], Settings(allow_private_image_hosts=True))


def test_the_address_rule_lets_public_addresses_through():
    assert download.may_connect(["8.8.8.8", "172.32.0.1", "2606:4700::1111", "::ffff:8.8.8.8"], Settings())


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "2130706433", "127.1", "[::ffff:127.0.0.1]"])
def test_loopback_gets_no_request_by_default(host, name):
    url = host.serve("/a", BODY).replace("127.0.0.1", name)
    assert "allow_private_image_hosts" in refusal(url, allow_private_image_hosts=False)
    assert not host.requests


def test_a_redirect_meets_the_address_rule_again(host, monkeypatch, resolve_to):
    monkeypatch.setattr(download, "is_public_ip", lambda address: address == "127.0.0.1")
    resolve_to(["127.0.0.1", "::1"])
    url = host.serve("/a", status=302, Location=host.serve("/b", BODY).replace("127.0.0.1", "images.test"))
    assert "images.test has a private" in refusal(url, allow_private_image_hosts=False)
    assert [request.path for request in host.requests] == ["/a"]


def test_the_name_is_looked_up_once_and_kept_in_the_host_header(host, resolve_to):
    resolve_to(["127.0.0.1"])  # a second lookup would find no answer
    url = host.serve("/a", BODY).replace("127.0.0.1", "images.test")
    assert get(url) == {url: BODY}
    assert host.requests[0].headers["Host"] == f"images.test:{host.server_port}"
    assert host.requests[0].headers["User-Agent"].startswith("mistral-serve/")


def test_a_host_is_reached_at_its_next_address_if_the_first_is_dead(host, resolve_to):
    resolve_to(["127.0.0.2", "127.0.0.1"])
    url = host.serve("/a", BODY).replace("127.0.0.1", "images.test")
    assert get(url) == {url: BODY}


def test_https_checks_the_certificate_against_the_name(monkeypatch, resolve_to):
    authority, server = pytest.importorskip("trustme").CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("images.test").configure_cert(server)
    with hosting(server) as host:
        by_address = host.serve("/a", BODY).replace("http:", "https:")
        by_name = by_address.replace("127.0.0.1", "images.test")
        resolve_to(["127.0.0.1"])
        assert "certificate" in refusal(by_name)

        client = ssl.create_default_context()
        authority.configure_trust(client)
        monkeypatch.setattr(download, "_tls_context", lambda: client)
        resolve_to(["127.0.0.1"])
        assert get(by_name) == {by_name: BODY}
        assert "certificate" in refusal(by_address)


def test_a_proxy_variable_is_not_used(host, monkeypatch):
    with hosting() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert list(get(host.serve("/a", BODY)).values()) == [BODY]
        assert not proxy.requests


@pytest.mark.parametrize("form", ["{}", "file://{}", "FILE://localhost{}", " {}"])
def test_a_caller_cannot_read_a_file(host, tmp_path, form):
    (tmp_path / "a.png").write_bytes(BODY)
    location = form.format(tmp_path / "a.png")
    assert refusal(location).startswith("messages[1].content[1]: an image must be a valid http, https or data: URL")
    if "://" in form:
        assert "not an http or https URL" in refusal(host.serve("/a", status=302, Location=location))


@pytest.mark.parametrize(
    "url",
    [
        "http://",
        "http://[::1",
        "http://127.0.0.1:99999/",
        "http://127.0.0.1:x/",
        "http://a\0b/",
        "iVBO",
    ],
)
def test_a_malformed_url_is_named_as_such(url, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it was looked up"))
    assert "must be a valid http" in refusal(url)


def test_a_url_works_as_it_is_pasted(host):
    host.serve("/caf%C3%A9%20menu.png", BODY)
    url = f" {host.url.upper()}/café menu.png?sig=a%2Fb+c=#top\n"
    assert get(url) == {url: BODY}
    assert host.requests[0].path.endswith("?sig=a%2Fb+c=")  # a signature covers the very bytes


def test_a_password_goes_to_its_own_host_only(host):
    with hosting() as other:
        url = host.serve("/a", status=307, Location=other.serve("/b", BODY)).replace("//", "//me:p%40ss@")
        assert get(url) == {url: BODY}
        assert host.requests[0].headers["Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
        assert "Authorization" not in other.requests[0].headers


def test_each_failure_names_the_field_and_the_cause_but_no_secret(host, caplog, resolve_to):
    def unknown():
        raise socket.gaierror

    caplog.set_level(logging.INFO)
    resolve_to(unknown)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        causes = {
            host.serve("/gone", status=404): "HTTP 404 Not Found",
            host.serve("/nowhere", status=302): "HTTP 302",
            host.serve("/short", BODY, Content_Length=5000): "broke off",
            host.serve("/gzip", BODY, Content_Encoding="gzip"): "broke off",
            host.route("/echo", lambda request: request.wfile.write(f"{request.path}\r\n\r\n".encode())): "broke off",
            host.serve("/loop", status=301, Location="/loop?key=SECRET"): "redirects more than 5",
            host.serve("/ftp", status=301, Location="ftp://127.0.0.1/?SECRET"): "not an http",
            f"http://127.0.0.1:{closed.getsockname()[1]}/": "could not connect to 127.0.0.1",
            "http://images.test/": "images.test was not found",
        }
        for url, cause in causes.items():
            message = refusal(data_url(BODY), url.replace("//", "//SECRET:SECRET@") + "?key=SECRET")
            assert message.startswith("messages[1].content[2]: ")
            assert cause in message
            assert "SECRET" not in message + caplog.text


def test_the_limit_on_images_counts_repeats_and_comes_before_any_fetch(host):
    url = host.serve("/a", BODY)
    assert refusal(*[url] * 33).startswith("messages[1].content[33]: the request has 33 images, and the limit is 32")
    assert not host.requests
    assert get(*[url] * 32) == {url: BODY}
    assert len(host.requests) == 1


def test_the_limit_on_redirects(host):
    urls = [host.serve("/0", BODY)] + [host.serve(f"/{n + 1}", status=302, Location=str(n)) for n in range(6)]
    assert get(urls[5]) == {urls[5]: BODY}
    assert "max_redirects" in refusal(urls[6])


def test_the_limit_on_bytes_however_they_come(host):
    for url in (
        data_url(BODY),
        host.serve("/declared", BODY, Content_Length=len(BODY)),
        host.serve("/undeclared", BODY),
        host.serve("/packed", gzip.compress(BODY), Content_Encoding="gzip"),
    ):
        assert get(url, max_image_bytes=len(BODY)) == {url: BODY}
        assert "limit of 1,023 bytes" in refusal(url, max_image_bytes=len(BODY) - 1)


def test_the_limit_on_a_requests_bytes_counts_each_image_once_however_it_comes(host):
    urls = [data_url(BODY), host.serve("/a", BODY), host.serve("/b", gzip.compress(BODY), Content_Encoding="gzip")]
    assert len(get(*urls, *urls, max_total_image_bytes=3 * len(BODY))) == 3
    assert "3,071 bytes (max_total_image_bytes)" in refusal(*urls, max_total_image_bytes=3 * len(BODY) - 1)


def test_downloads_that_pass_that_limit_together_are_stopped_before_any_has_ended(host):
    def send_and_stall(request):
        request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + BODY)
        host.closing.wait()

    urls = [host.route(f"/{n}", send_and_stall) for n in range(3)]
    assert "max_total_image_bytes" in refusal(*urls, max_total_image_bytes=2 * len(BODY))


def test_a_large_body_is_refused_without_being_held(host):
    get(host.serve("/warm", BODY))
    urls = (
        host.serve("/packed", gzip.compress(bytes(64 << 20), 1), Content_Encoding="gzip"),
        host.serve("/promised", Content_Length=1 << 40),
        data_url(bytes(24 << 20)),
    )
    for url in urls:
        tracemalloc.start()
        try:
            assert "max_image_bytes" in refusal(url, max_image_bytes=1 << 20)
            assert tracemalloc.get_traced_memory()[1] < 12 << 20
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nX-Slow: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_the_deadline_ends_a_host_that_drips(host, start):
    def drip(request):
        request.wfile.write(start)
        while not host.closing.wait(0.02):
            request.wfile.write(b"x")

    assert "within 0.3 s (image_fetch_seconds)" in refusal(host.route("/a", drip), image_fetch_seconds=0.3)


def test_the_deadline_does_not_wait_for_a_lookup(resolve_to):
    release, ended = threading.Event(), threading.Event()

    def hang():
        release.wait(60)
        ended.set()
        raise socket.gaierror

    resolve_to(hang)
    try:
        assert "image_fetch_seconds" in refusal("http://images.test/", image_fetch_seconds=0.2)
        assert not ended.is_set()
    finally:
        release.set()


def test_images_are_fetched_together(host):
    together = threading.Barrier(8, timeout=30)

    def answer(request):
        together.wait()
        request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + request.path.encode())

    urls = [host.route(f"/{n}", answer) for n in range(8)]
    assert get(*urls) == {url: f"/{n}".encode() for n, url in enumerate(urls)}


def test_one_failure_hangs_up_on_the_other_downloads(host):
    arrived, hung_up = threading.Event(), threading.Event()

    def stall(request):
        arrived.set()
        request.rfile.read()
        hung_up.set()

    async def fail_and_watch():
        urls = host.route("/slow", stall), host.route("/bad", lambda it: arrived.wait(30) and it.send_error(500))
        with pytest.raises(InvalidRequest, match=r"content\[2\].*HTTP 500"):
            await fetch.fetch_files(request_for(*urls), Settings(allow_private_image_hosts=True))
        assert await asyncio.to_thread(hung_up.wait, 10)

    asyncio.run(fail_and_watch())


def test_the_event_loop_runs_while_a_data_url_is_decoded(monkeypatch):
    threads, decode = set(), base64.b64decode

    def spy(text, **options):
        threads.add(threading.current_thread())
        assert len(text) < 1 << 20  # one call holds the interpreter's lock
        return decode(text, **options)

    data = BODY * 4096
    monkeypatch.setattr(base64, "b64decode", spy)
    assert list(get(data_url(data)).values()) == [data]
    assert threads
    assert threading.current_thread() not in threads
