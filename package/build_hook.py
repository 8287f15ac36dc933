"""In the wheel, `common`, `models` and `tasks` lie inside `fivefold`. This build hook makes the imports say so."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def nest_imports(source: str) -> str:
    source = re.sub(r"(?m)^( *)from (common|models|tasks)\b(?=[\w.]* import )", r"\1from fivefold.\2", source)
    return re.sub(r"(?m)^( *)import (common|models|tasks)$", r"\1from fivefold import \2", source)


class NestImports(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        self.scratch = tempfile.TemporaryDirectory()
        # `common` and `models` import their own modules relatively, and are packed as they are.
        files = [*root.glob("train_*.py"), *root.glob("tasks/**/*.py")]
        files += [root / "infer.py", root / "score.py", root / "export.py", root / "app.py"]
        places = {file: file.relative_to(root) for file in files}
        places |= {file: Path(file.name) for file in root.glob("package/*.py") if file.name != "build_hook.py"}
        for file, place in places.items():
            copy = Path(self.scratch.name, place)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(nest_imports(file.read_text("utf-8")), "utf-8")
            build_data["force_include"][str(copy)] = str(place)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
