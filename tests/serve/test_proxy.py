"""Signing in, from another site and through a real nginx. Everything listens on loopback."""

import http.server
import os
import shutil
import socket
import ssl
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from browsers import PROGRAMS, browser
from calculators import A, Page, exported, plain_model

from benchmarks.serving import served

pytestmark = pytest.mark.slow
TOKENS = "a-secret-of-some-length", "another-secret-of-some-length"
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log error.log; events {{}}
http {{
  access_log off;
  client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
  uwsgi_temp_path uwsgi; scgi_temp_path scgi;
  server {{
    listen 127.0.0.1:{port} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;
    location /risk/ {{
      proxy_pass {closed};
      proxy_set_header X-Forwarded-Proto $scheme;
      proxy_set_header Authorization "Basic c3RhZmY6c3RhZmY=";
    }}
    location /bare/ {{ proxy_pass {open}; }}
    location /usual/ {{
      proxy_pass {open}; proxy_http_version 1.1; proxy_set_header X-Forwarded-For $remote_addr;
    }}
  }}
}}
"""


@pytest.fixture(scope="module")
def addresses(tmp_path_factory):
    """Of two calculators with tokens, and one without."""
    path = exported(plain_model(), tmp_path_factory.mktemp("model"))
    with ExitStack() as stack:
        options = [("--token", token) for token in TOKENS] + [()]
        yield [stack.enter_context(served(path, *given))[0] for given in options]


@pytest.fixture(scope="module")
def nginx(addresses, tmp_path_factory):
    if not (program := shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs nginx")
    folder = tmp_path_factory.mktemp("nginx")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    certificate = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem"
    certificate += " -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(certificate.split(), cwd=folder, check=True, capture_output=True)
    (folder / "nginx.conf").write_text(
        NGINX.format(port=port, closed=addresses[0], open=addresses[2])
    )
    with subprocess.Popen(
        [program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]
    ) as process:
        try:
            for _ in range(100):
                if (folder / "nginx.pid").exists():
                    break
                time.sleep(0.1)
            yield (
                f"https://127.0.0.1:{port}",
                ssl.create_default_context(cafile=folder / "cert.pem"),
            )
        finally:
            process.terminate()


@pytest.fixture(params=PROGRAMS)
def driver(request):
    with browser(request.param) as opened:
        yield opened


@contextmanager
def webmail(link):
    """Another site, with a link in it."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(f'<a href="{link}">The calculator</a>'.encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.2", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.2:{server.server_port}/"
        server.shutdown()


def follow(driver, link):
    with webmail(link) as address:
        driver.get(address)
        driver.find_element("tag name", "a").click()
        page = Page(driver)
    assert "token" not in driver.current_url
    return page


def gives_risks(page):
    page.fill(treated="1", age="52")
    page.paste(A)
    return len(page.calculate()) == 3


def test_links_from_another_site_sign_in_to_two_calculators(driver, addresses):
    driver.get(addresses[0])
    assert "the link that you were given" in driver.find_element("tag name", "p").text
    for address, token in zip(addresses, TOKENS, strict=False):
        follow(driver, f"{address}?token={token}")
    assert gives_risks(Page(driver, addresses[0]))
    assert not any(token in str(driver.get_cookies()) for token in TOKENS)


def test_under_a_path_behind_tls_and_a_proxys_own_sign_in(driver, nginx):
    assert gives_risks(follow(driver, f"{nginx[0]}/risk/?token={TOKENS[0]}"))
    (cookie,) = driver.get_cookies()
    assert (cookie["secure"], cookie["httpOnly"], cookie["path"].rstrip("/")) == (
        True,
        True,
        "/risk",
    )


def test_nothing_comes_through_a_proxy_without_the_token(nginx, addresses):
    with httpx.Client(verify=nginx[1], trust_env=False) as client:
        assert client.get(f"{addresses[2]}model").status_code == 200
        for path, status in (("risk", 401), ("bare", 403), ("usual", 403)):
            assert client.get(f"{nginx[0]}/{path}/model").status_code == status
