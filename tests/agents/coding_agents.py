"""`python -m tests.agents.coding_agents NAME URL`, in a throwaway folder. Each is set up as in docs/agents.md."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ANSWER, NOTE = "It snows.", "Bring skis."
QUESTION = "What does the note say?"
PAGE = (Path(__file__).parents[2] / "docs" / "agents.md").read_text(encoding="utf-8")
SECOND_TURN = """
const { streamText, stepCountIs, tool } = await import("ai");
const { z } = await import("zod");
const tools = { weather: tool({ inputSchema: z.object({ city: z.enum(["Oslo"]) }), execute: () => "Snow" }) };
const ask = { model, tools, stopWhen: stepCountIs(3), messages: [{ role: "user", content: "Weather?" }] };
const first = streamText({ ...ask, providerOptions });
console.log("first:", await first.text);
ask.messages.push(...(await first.response).messages, { role: "user", content: "And tomorrow?" });
console.log("second:", (await generateText({ ...ask, providerOptions })).text);
await generateText(ask).catch((error) => console.log("stored:", error.message));
"""


def snippet(language, url):
    return re.search(rf"(?s)```{language}\n(.*?)```", PAGE)[1].replace("http://127.0.0.1:8000", url)


def run(*command, cwd=None, status=0, **variables):
    """With none of this machine's variables, which may hold credentials."""
    path = [f"{os.environ['AGENTS_MODULES']}/.bin", str(Path(shutil.which("node")).parent), os.defpath]
    environment = {"PATH": os.pathsep.join(path), "HOME": os.getcwd(), "DO_NOT_TRACK": "1", **variables}
    done = subprocess.run(
        command, env=environment, cwd=cwd or "work", input="", capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def claude(url, *options, status=0):
    script = snippet("sh", url).rstrip() + ' --output-format stream-json --verbose --max-turns 3 "$@"'
    quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1"}
    printed = run("sh", "-c", script, "sh", *options, status=status, CLAUDE_CONFIG_DIR=f"{os.getcwd()}/claude", **quiet)
    return [json.loads(line) for line in printed.splitlines()]


def claude_code(url):
    for turn in range(5):
        events = claude(url, *["--continue"] * bool(turn))
        [result] = [event["message"]["content"][0] for event in events if event["type"] == "user"]
        usages = [event["message"]["usage"] for event in events if event["type"] == "assistant"]
        print(*(f"cached {each['cache_read_input_tokens']}, computed {each['input_tokens']};" for each in usages))
        assert (result["content"], events[-1]["result"]) == (NOTE, ANSWER)
    # The request after the tool's result. Before it, the question moved the list of tools, as Mistral's format has it.
    assert usages[-1]["cache_read_input_tokens"] > 9 * usages[-1]["input_tokens"]


def claude_code_past_the_context(url):
    assert claude(url, status=1)[-1]["result"].startswith("Prompt is too long")


def codex(url, named_model=True):
    config = snippet("toml", url) if named_model else snippet("toml", url).partition("\n")[2]
    quiet = "[analytics]\nenabled = false\n[feedback]\nenabled = false\n"
    Path("codex").mkdir()
    Path("codex/config.toml").write_text(f"check_for_update_on_startup = false\n{config}{quiet}")
    variables = {"CODEX_HOME": f"{os.getcwd()}/codex", "MISTRAL_SERVE_API_KEY": "sesame"}

    assert run("codex", "exec", "--skip-git-repo-check", QUESTION, **variables).strip() == ANSWER
    [log] = Path("codex/sessions").rglob("*.jsonl")
    items = [json.loads(line)["payload"] for line in log.read_text(encoding="utf-8").splitlines()]
    [output] = [item for item in items if str(item.get("type")).endswith("call_output")]
    print(output)
    assert NOTE in str(output["output"])


def codex_on_its_default_model(url):
    """Its tools then come in an input item, and the main one is a custom tool for JavaScript."""
    codex(url, named_model=False)


def ai_sdk(url):
    program = snippet("js", url) + SECOND_TURN
    printed = run("node", "--input-type=module", "-e", program, cwd=Path(os.environ["AGENTS_MODULES"]).parent)
    assert re.search(f"first: {ANSWER}\nsecond: {ANSWER}\nstored: .*`store: false`", printed), printed


if __name__ == "__main__":
    Path("work").mkdir()
    Path("work/note").write_text(NOTE)
    globals()[sys.argv[1]](sys.argv[2])
