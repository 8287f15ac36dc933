import ast

import pytest
from support import ROOT

SCRIPTS = {path.stem for path in ROOT.glob("*.py")}
SOURCE = sorted([*ROOT.glob("*.py"), *ROOT.glob("common/*.py"), *ROOT.glob("models/*.py")])


@pytest.mark.parametrize("path", SOURCE, ids=lambda path: str(path.relative_to(ROOT)))
def test_only_scripts_import_common_and_models_and_nothing_imports_a_script(path):
    imported = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            imported |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.level != 1:
            imported.add(node.module.split(".")[0])
    assert not imported & (SCRIPTS | (set() if path.parent == ROOT else {"common", "models"}))
