"""Takes the metadata from the project's own, so that the two installs cannot drift apart."""

import sys
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class FromTheProject(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        project = tomllib.loads((Path(self.root).parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        metadata.update({name: project[name] for name in ("license", "requires-python", "scripts")})
        left_out = self.config["leave-out"]
        metadata["dependencies"] = [line for line in project["dependencies"] if Requirement(line).name not in left_out]
