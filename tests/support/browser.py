"""The system's Chromium, headless, which can reach nothing but loopback. Or Firefox, for tests/page/test_firefox.py."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.http.helpers import PATIENCE

FIREFOX = os.environ.get("FIREFOX_IN_NAMESPACE")  # its path; no switch keeps it from calling outside hosts
CHROMIUMS = ["chromium-headless-shell", "chromium", "chromium-browser"]  # the first opens a page in half the time
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"]
# A name that ends in .test leads to loopback, as a proxy's name does, or a stranger's after DNS rebinding.
NO_NAMES = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
PLAIN = ["--accept-lang=en-US", "--disable-gpu"]  # a person's browser names a language, and the shell would not
CLIPBOARD = {"dom.events.testing.asyncClipboard": True}


@contextlib.contextmanager
def launched():
    """Playwright keeps an event loop running in this thread, so close this before tests that need their own."""
    path = FIREFOX or next(filter(None, map(shutil.which, CHROMIUMS)), None)
    if not path:
        pytest.skip("there is no chromium on the PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        if FIREFOX:
            yield playwright.firefox.launch(executable_path=path, channel="moz-firefox", firefox_user_prefs=CLIPBOARD)
        else:
            yield playwright.chromium.launch(executable_path=path, args=[*QUIET, NO_NAMES, *PLAIN])


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser
