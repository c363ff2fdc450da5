"""The system's Chromium, headless, which can reach nothing but loopback."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.http.helpers import PATIENCE

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"]
# A name that ends in .test leads to loopback, as a proxy's name does, or a stranger's after DNS rebinding.
NO_NAMES = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextlib.contextmanager
def chromium():
    """Playwright keeps an event loop running in this thread, so close this before tests that need their own."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("there is no chromium on the PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*QUIET, NO_NAMES])


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched
