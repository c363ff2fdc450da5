"""Claude Code, Codex and Vercel's AI SDK against the real server, on models that make one call and then answer."""

import os
import sys
from pathlib import Path

import pytest

from testbed import scripted
from tests.support.clients import run_beside_server

pytestmark = pytest.mark.slow

SCRIPT = "text((await tools.exec_command({cmd:'cat note'})).output)"


@pytest.mark.parametrize(
    ("name", "tool", "arguments", "context"),
    [
        ("claude_code", "Bash", {"command": "cat note"}, 32768),
        ("claude_code_past_the_context", "Bash", {"command": "cat note"}, 4096),
        ("codex", "exec_command", {"cmd": "cat note"}, 32768),
        ("codex_on_its_default_model", "functions.exec", {"input": SCRIPT}, 32768),
        ("ai_sdk", "Bash", {"command": "cat note"}, 640),
    ],
)
def test_a_whole_run_of(name, tool, arguments, context, tmp_path):
    if "AGENTS_MODULES" not in os.environ or not Path(os.environ["AGENTS_MODULES"]).is_dir():
        pytest.skip("`make test-slow` installs the agents, where there is npm")
    command = [sys.executable, "-m", "tests.agents.coding_agents", name, "{url}"]

    run_beside_server(scripted.user_of(tool, arguments), tmp_path, command, context, {})
