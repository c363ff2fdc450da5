"""Inferless's own CLI, as a subprocess. It exits 0 after most failures, so its callers judge by what it says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from mistral_serve.errors import SetupError

# The access token is a JWT, and those all start alike. A traceback may show only the start of one.
_TOKEN = re.compile(r"eyJ[\w.-]{8,}|(?<=Bearer )\S+|(?<=INFERLESS_ACCESS_TOKEN=)\S+")
# Whole lines with no colour and no boxed tracebacks: a token that was folded would slip past that pattern.
_PLAIN_OUTPUT = {
    "COLUMNS": "10000",
    "_TYPER_STANDARD_TRACEBACK": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "utf-8",
}


def redact(text: str) -> str:
    return _TOKEN.sub("[token]", text)


class Client:
    def __init__(self, folder: Path) -> None:
        """`folder` is where the commands run, and so what they upload."""
        program = shutil.which("inferless")
        if program is None:
            raise SetupError(
                "The `inferless` command is not on PATH. Its packages clash with ours, so give it an environment of "
                "its own:\n"
                "  python3.10 -m venv ~/.venvs/inferless\n"
                "  ~/.venvs/inferless/bin/pip install inferless-cli 'click<8.2'\n"
                '  export PATH="$PATH:$HOME/.venvs/inferless/bin"\n'
                "  inferless login"
            )
        self._program, self._folder = os.path.abspath(program), folder

    def run(self, *arguments: str, echo: bool = True) -> str:
        """The command's output without the access token. With `echo` it is also shown, as it comes."""
        environment = {name: value for name, value in os.environ.items() if name != "FORCE_COLOR"} | _PLAIN_OUTPUT
        lines = []
        with subprocess.Popen(
            [self._program, *arguments],
            cwd=self._folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                if line := redact(line).strip():
                    lines.append(line)
                    if echo:
                        print(f"inferless: {line}", file=sys.stderr)
        return "\n".join(lines)

    def models(self) -> dict[str, str]:
        """The workspace's model ids by name. This also shows that the CLI is up to date and logged in."""
        output = self.run("model", "list", echo=False)
        if "Model List" not in output and "No models found" not in output:
            raise SetupError(f"The Inferless CLI could not list your models. It said:\n{output}")
        rows = re.findall(r"^│ (\S+) +│ (\S+) +│", output, re.MULTILINE)
        return {name: model_id for model_id, name in rows[1:]}  # the first row is the heading
