import ast
import sys
from importlib import metadata

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from mistral_serve.entrypoints.inferless.replica import REQUIRED_MODULES
from tests.inferless.world import ROOT, RUNTIME_FILE, read_pyproject

LINES = yaml.safe_load((ROOT / RUNTIME_FILE).read_text())["build"]["python_packages"]
PINS = {canonicalize_name(name): version for name, version in (line.split("==") for line in LINES)}
FIXED_BY_A_PIN = {"pydantic_core", "triton"}  # pydantic and torch each demand one version


def test_the_pins_are_inside_pyprojects_ranges():
    project = read_pyproject()["project"]
    requirements = map(Requirement, project["dependencies"] + project["optional-dependencies"]["inferless"])
    ranges = {canonicalize_name(requirement.name): requirement.specifier for requirement in requirements}
    shared = PINS.keys() & ranges.keys()

    assert {"torch", "transformers", "inferless", "pi-heif"} <= shared
    assert {name: PINS[name] for name in shared if PINS[name] not in ranges[name]} == {}


def test_every_library_that_the_app_can_import_is_pinned():
    package = ROOT / "mistral_serve"
    outer = {"batch", "endpoint", "entrypoints", "protocols"}
    sources = [path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in outer]
    sources += [package / "entrypoints" / "inferless" / name for name in ("flags.py", "replica.py")]
    protocols = ("flat_fields", "answer_bounds", "base", "pointers", "refusals", "served")
    sources += [package / "protocols" / f"{name}.py" for name in protocols]
    modules = set(REQUIRED_MODULES)
    for node in (node for path in [ROOT / "app.py", *sources] for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]
            modules |= {name.partition(".")[0] for name in names}
    libraries = modules - sys.stdlib_module_names - FIXED_BY_A_PIN - {"mistral_serve"}
    providers = {"cv2": "opencv-python-headless", "docx": "python-docx", "PIL": "pillow", "yaml": "pyyaml"}

    assert {name for name in libraries if canonicalize_name(providers.get(name, name)) not in PINS} == set()


@pytest.mark.runtime
def test_this_environment_is_the_containers():
    assert sys.version_info[:2] == (3, 10)
    assert {name: metadata.version(name) for name in PINS} == PINS
    with pytest.raises(metadata.PackageNotFoundError):  # the platform does not install the project
        metadata.distribution("mistral-serve")
