import ast
import importlib

import pytest
from support import ROOT

import models
from common.flags import as_flags

SCRIPTS = {path.stem for path in ROOT.glob("*.py")}
SOURCE = sorted([*ROOT.glob("*.py"), *ROOT.glob("common/*.py"), *ROOT.glob("models/*.py"), *ROOT.glob("package/*.py")])


def tree_of(path):
    return ast.parse(path.read_text("utf-8"))


@pytest.mark.parametrize("path", SOURCE, ids=lambda path: str(path.relative_to(ROOT)))
def test_only_scripts_import_common_and_models_and_nothing_imports_a_script(path):
    imported = set()
    for node in ast.walk(tree_of(path)):
        if isinstance(node, ast.Import):
            imported |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.level != 1:
            imported.add(node.module.split(".")[0])
    assert not imported & (
        SCRIPTS
        | {"benchmarks", "package", "fivefold", "tests"}
        | (set() if path.parent == ROOT else {"common", "models"})
    )


@pytest.mark.parametrize("path", sorted(ROOT.glob("common/*.py")), ids=lambda path: path.name)
def test_common_names_no_network_and_owns_no_update(path):
    nodes = list(ast.walk(tree_of(path)))
    names = {getattr(node, field, None) for node in nodes for field in ("id", "attr")}
    names |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    calls = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    assert not names & {*models.networks(), "backward"}
    assert not {call for call in calls if call.endswith(".step")} - {"super().step"}  # which is Muon's own


@pytest.mark.parametrize("name", sorted(name for name in SCRIPTS if name.startswith("train_")))
def test_the_scripts_share_one_order_and_every_flag_is_read(name):
    tops = [getattr(node, "name", None) or ast.unparse(node).split()[0] for node in tree_of(ROOT / f"{name}.py").body]
    order = ["TASK", "Args", "PRESETS", "validate", "main"]
    assert [top for top in tops if top in order] == order

    read = set()
    for path in [ROOT / f"{name}.py", *ROOT.glob("common/*.py"), *ROOT.glob("models/*.py")]:
        tree = tree_of(path)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name == "check":  # checking a flag is not using it
                node.body = []
        read |= {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for preset in importlib.import_module(name).PRESETS.values():
        assert set(as_flags(preset)) - read <= {"preset", "config_path"}  # those two are peeked at by name
