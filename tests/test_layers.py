"""The rules of docs/architecture.md about who may import whom. Imports inside functions count too."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import mistral_serve

PACKAGE = Path(mistral_serve.__file__).parent
# What each layer may import, and through them all that they may.
BELOW = {
    "__main__": {"entrypoints"},
    "entrypoints": {"batch"},
    "batch": {"endpoint"},
    "endpoint": {"protocols"},
    "protocols": {"llm"},
    "llm": {"admission", "generation"},
    "admission": {"chat", "engine"},
    "generation": {"chat", "engine"},
    "chat": {"documents"},
    "documents": {"runtime"},
    "engine": {"checkpoint"},
    "model": {"kernels"},
    "kernels": {"quant"},
    "checkpoint": {"model"},
    "quant": {"runtime"},
    "runtime": {"schemas", "settings"},
    "schemas": {"errors"},
    "settings": {"errors"},
    "errors": set(),
}

# By their names within the package, such as "engine.step". The package's own __init__ only re-exports.
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imported_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(tree):
    """A name is that of a module, or of something in one."""
    for name in imported_names(tree):
        if name.startswith("mistral_serve."):
            name = name.removeprefix("mistral_serve.")
            yield from [module for module in (name, name.rpartition(".")[0]) if module in MODULES][:1]


IMPORTS = {module: set(own_imports(tree)) - {module} for module, tree in MODULES.items()}
EDGES = [(module, target) for module, targets in IMPORTS.items() for target in targets]


def layer(module):
    return module.partition(".")[0]


def may_import(importer):
    return {importer}.union(*map(may_import, BELOW[importer]))


def test_every_module_has_a_layer():
    assert set(map(layer, MODULES)) == set(BELOW)


def test_imports_run_one_way():
    assert len(EDGES) > 300
    assert [(module, target) for module, target in EDGES if layer(target) not in may_import(layer(module))] == []


def test_there_is_no_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(MODULES)


def test_only_the_branch_from_the_engine_down_imports_torch():
    heavy = {"torch", "bitsandbytes", "triton"}
    importers = {module for module, tree in MODULES.items() if heavy & set(map(layer, imported_names(tree)))}
    importers |= {module for module, target in EDGES if target == "runtime.hardware"}

    assert set(map(layer, importers - {"runtime.hardware"})) <= {"engine", "model", "kernels", "checkpoint", "quant"}


def test_the_outer_layers_reach_the_engine_only_through_llm_and_entry_points_not_each_other():
    def entry_point(module):
        return module.split(".")[1] if module.startswith("entrypoints.") else None

    for module, target in EDGES:
        if layer(module) in ("entrypoints", "batch", "endpoint", "protocols"):
            assert layer(target) not in ("admission", "engine", "model", "kernels"), (module, target)
        if entry_point(module) not in (None, "cli"):  # which launches the others
            assert entry_point(target) in (None, entry_point(module)), (module, target)


def test_no_module_touches_a_private_name_of_another():
    def is_private(name):
        return name.startswith("_") and not name.startswith("__") and name != "_replace"  # public on a NamedTuple

    found = []
    for module, tree in MODULES.items():
        ours = [name for name in imported_names(tree) if name.startswith("mistral_serve.")]
        found += [(module, name) for name in ours if is_private(name.rpartition(".")[2])]
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                owner = ast.unparse(node.value)
                if owner not in ("self", "cls") and layer(owner) not in ("torch", "bnb", "os"):
                    found.append((module, ast.unparse(node)))
    assert found == []


def libraries_loaded_by(code, libraries):
    report = f"; import sys; print(*{libraries!r} & set(sys.modules))"
    return subprocess.check_output([sys.executable, "-c", code + report], cwd=PACKAGE.parent, text=True).split()


@pytest.mark.parametrize(
    "code",
    [
        "from mistral_serve.entrypoints.cli import build_parser; build_parser().format_help()",
        "from mistral_serve import ChatRequest, Settings, log_mlflow_model",
        "import app",
    ],
)
def test_help_validation_and_the_app_load_nothing_heavy(code):
    if code == "import app":
        pytest.importorskip("inferless", reason="the SDK does not install on Python 3.13")
    assert libraries_loaded_by(code, {"torch", "transformers", "mlflow", "ray", "fastapi", "pyarrow"}) == []


def test_a_first_text_answer_needs_neither_transformers_nor_bitsandbytes(miniature):
    """Each takes seconds to import, which a cold start would wait for."""
    code = (
        f"from mistral_serve import LLM, Settings; llm = LLM(Settings(model={str(miniature)!r}, device='cpu')); "
        "llm.chat([{'role': 'user', 'content': 'Hello'}], max_tokens=2)"
    )
    assert libraries_loaded_by(code, {"torch", "transformers", "bitsandbytes"}) == ["torch"]
