"""The page's tests again, in Firefox."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support import namespace


@pytest.mark.slow
def test_the_page_works_in_firefox(miniature, reasoner_llm):
    """The fixtures build their models first, since nothing can be fetched in the namespace."""
    firefox = shutil.which("firefox-esr") or shutil.which("firefox")
    if not firefox or "CLIENTS_BIN" not in os.environ:
        pytest.skip("this needs firefox on the PATH, and the environment that `make test-slow` builds")
    here = Path(__file__)
    tests = [Path(os.environ["CLIENTS_BIN"], "python"), "-m", "pytest", here.parent, "--ignore", here, "-m", ""]

    result = namespace.run(tests, timeout=3600, env=os.environ | {"FIREFOX_IN_NAMESPACE": firefox})

    assert result.returncode == 0, result.stdout
