"""Imports run one way, and only the engine imports torch."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import mistral_serve

PACKAGE = Path(mistral_serve.__file__).parent
RANKS = {"__main__": 4, "entrypoints": 3, "llm": 2, "generation": 2, "chat": 1, "engine": 1}  # the rest is 0


def imports():
    for path in PACKAGE.rglob("*.py"):
        if path == PACKAGE / "__init__.py":
            continue
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path, layer, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, layer, [*node.module.split("."), alias.name]) for alias in node.names)


def test_imports_run_one_way():
    ours = [(path, layer, name[1]) for path, layer, name in imports() if name[0] == "mistral_serve" and name[1:]]
    assert len(ours) > 100
    assert not [(path, target) for path, layer, target in ours if RANKS.get(target, 0) > RANKS.get(layer, 0)]
    assert not [path for path, layer, target in ours if {layer, target} == {"chat", "engine"}]


def test_only_the_engine_imports_torch():
    assert {layer for _, layer, name in imports() if name[0] in ("torch", "bitsandbytes", "triton")} == {"engine"}


@pytest.mark.parametrize(
    "code",
    [
        "from mistral_serve.entrypoints.cli import build_parser; build_parser().format_help()",
        "from mistral_serve import ChatRequest, Settings, log_mlflow_model",
        "import app",
    ],
)
def test_help_validation_and_the_app_load_nothing_heavy(code):
    report = "; import sys; print(*{'torch', 'transformers', 'mlflow', 'ray', 'fastapi', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code + report], cwd=PACKAGE.parent, text=True).strip() == ""
