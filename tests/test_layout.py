import argparse
import ast
import graphlib
import importlib
import re

import pytest
from support import ROOT

import common
import models
from common.args import as_flags
from common.flags import parse
from tasks.registry import TASKS

SCRIPTS = {path.stem for path in ROOT.glob("*.py")}
TRAINING_SCRIPTS = sorted(name for name in SCRIPTS if name.startswith("train_"))
COMMON = sorted(ROOT.glob("common/**/*.py"))
SOURCE = sorted([*ROOT.glob("*.py"), *COMMON, *ROOT.glob("tasks/**/*.py"), *ROOT.glob("models/**/*.py")])
SOURCE += sorted(ROOT.glob("package/*.py"))
ALL_BUT_TESTS = SOURCE + sorted(ROOT.glob("benchmarks/**/*.py"))
COMMON_ORDER = [
    *("errors", "files", "args", "audio", "demo", "data", "metrics", "score_summary"),
    *("checkpoint", "hub", "run", "launch", "optim", "gan", "flags"),
]
LAYERS = {"common", "models", "tasks"}


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(ROOT)))


def tree_of(path):
    return ast.parse(path.read_text("utf-8"))


def imports_of(path):
    """Each module that a file imports, and each name that it takes from one, as a dotted path from the root."""
    found = set()
    for node in ast.walk(tree_of(path)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            module = ".".join([*package, *filter(None, [node.module])])
            found |= {module, *(f"{module}.{alias.name}" for alias in node.names)}
    return found


@each(SOURCE)
def test_imports_run_from_scripts_to_tasks_to_common_and_models(path):
    folder = path.relative_to(ROOT).parts[0]
    allowed = {folder} if folder in ("common", "models") else LAYERS | {folder}
    if folder == "app.py":  # a copy of it has only the public API
        allowed = {"package", "fivefold"}
    forbidden = (SCRIPTS | LAYERS | {"benchmarks", "package", "fivefold", "tests"}) - allowed
    assert not {name.split(".")[0] for name in imports_of(path)} & forbidden


def file_of(module):
    """The project's file that a dotted path names, or None."""
    place = ROOT / module.replace(".", "/")
    return next((path for path in (place / "__init__.py", place.with_suffix(".py")) if path.is_file()), None)


def project_imports(path):
    """(module, name, local name) for each import from the project. The name is None where a module itself is taken."""
    for node in ast.walk(tree_of(path)):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else []:
            package = path.relative_to(ROOT).parts[: -node.level] if getattr(node, "level", 0) else ()
            module = ".".join([*package, *filter(None, [getattr(node, "module", None)])])
            whole = f"{module}.{alias.name}".lstrip(".")
            if file_of(whole):
                yield whole, None, alias.asname or alias.name
            elif module and file_of(module):
                yield module, alias.name, alias.asname or alias.name


def test_there_is_no_import_circle_even_inside_functions():
    graph = {path: {file_of(module) for module, _, _ in project_imports(path)} for path in ALL_BUT_TESTS}
    assert graph[ROOT / "infer.py"] >= {ROOT / "tasks/loading.py", ROOT / "common/data/__init__.py"}
    graphlib.TopologicalSorter(graph).prepare()  # which raises with the circle


@each([path for path in COMMON if path != ROOT / "common/__init__.py"])
def test_common_imports_only_from_earlier_entries(path):
    own = path.relative_to(ROOT).parts[1].removesuffix(".py")
    imported = {module.split(".")[1] for module, _, _ in project_imports(path)}
    assert imported <= set(COMMON_ORDER[: COMMON_ORDER.index(own) + 1])


def lines_of(paths):
    return sum(len(path.read_text("utf-8").splitlines()) for path in paths)


@pytest.mark.parametrize("name", TRAINING_SCRIPTS)
def test_a_script_is_short_and_imports_few_of_the_projects_modules(name):
    path = ROOT / f"{name}.py"
    assert lines_of([path]) <= 300
    assert len({module for module, _, _ in project_imports(path)}) <= 16


def test_common_and_the_whole_project_do_not_grow():
    """Until they meet the budgets below, these limits hold them at their present size."""
    assert lines_of(COMMON) <= 6920
    assert lines_of(ALL_BUT_TESTS) <= 23_770


@pytest.mark.xfail(
    reason="both are over their budgets, which they can meet only by losing documented features", strict=True
)
def test_common_and_the_whole_project_keep_to_their_budgets():
    assert lines_of(COMMON) <= 5200
    assert lines_of(ALL_BUT_TESTS) <= 20_500


def names_used_by(script):
    """(module, name) for all that a script imports from the project, or takes from a module that it imports."""
    attributes = [node for node in ast.walk(tree_of(script)) if isinstance(node, ast.Attribute)]
    for module, name, local_name in project_imports(script):
        if name:
            yield module, name
        else:
            yield from ((module, node.attr) for node in attributes if ast.unparse(node.value) == local_name)


def test_the_scripts_use_exactly_the_documented_interface():
    _, _, section = (ROOT / "docs/modify.md").read_text("utf-8").partition("\n## The public interface\n")
    rows = [re.findall(r"`([\w.]+)`", line) for line in section.splitlines() if line.startswith("| `")]
    documented = {(module, name) for module, *names in rows for name in names}
    assert {pair for name in TRAINING_SCRIPTS for pair in names_used_by(ROOT / f"{name}.py")} == documented


def test_the_map_of_common_names_its_entries():
    entries = {path.relative_to(ROOT / "common").parts[0] for path in COMMON}
    assert [entry for entry in entries if not entry.startswith("_") and entry not in common.__doc__] == []


@pytest.mark.parametrize("script", ["infer.py", "score.py"])
def test_infer_and_score_know_no_task(script):
    nodes = ast.walk(tree_of(ROOT / script))
    assert not {node.value for node in nodes if isinstance(node, ast.Constant)} & set(TASKS)
    assert not imports_of(ROOT / script) & {
        f"tasks.{task}{end}" for task in TASKS for end in ("", ".inference", ".scoring")
    }


@each(COMMON)
def test_common_names_no_network_and_owns_no_update(path):
    nodes = list(ast.walk(tree_of(path)))
    names = {getattr(node, field, None) for node in nodes for field in ("id", "attr")}
    names |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    calls = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    assert not names & {*models.networks(), "backward"}
    assert not {call for call in calls if call.endswith(".step")} - {"super().step"}  # which is Muon's own


def files_reached_from(script):
    """The script, and the project's files that it imports, directly or through others."""
    reached, waiting = set(), [script, ROOT / "models/retired.py"]  # which `tasks.parse` gives every script
    while waiting:
        path = waiting.pop()
        if path.exists() and path not in reached:
            reached.add(path)
            for name in imports_of(path) - {"models", "tasks"}:  # those two import every network and every task
                place = ROOT / name.replace(".", "/")
                waiting += [place.with_suffix(".py"), place / "__init__.py"]
    return reached


def settings_read_in(path):
    """The X of each `args.X`, `args.model.X` and `config.X`, and of each `self.X` in a dataclass of flags."""
    tree = tree_of(path)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == "check":  # checking a flag is not using it
            node.body = []
    read = set()
    for top in tree.body:
        owners = r"(.*\.)?(args|args\.model|config)" + ("|self" if getattr(top, "name", "").endswith("Args") else "")
        attributes = [node for node in ast.walk(top) if isinstance(node, ast.Attribute)]
        read |= {node.attr for node in attributes if re.fullmatch(owners, ast.unparse(node.value))}
    return read


@pytest.mark.parametrize("name", TRAINING_SCRIPTS)
def test_the_scripts_share_one_order_and_every_flag_is_read(name):
    tops = [getattr(node, "name", None) or ast.unparse(node).split()[0] for node in tree_of(ROOT / f"{name}.py").body]
    order = ["TASK", "Args", "PRESETS", "validate", "main"]
    assert [top for top in tops if top in order] == order

    read = set().union(*map(settings_read_in, files_reached_from(ROOT / f"{name}.py")))
    for preset in importlib.import_module(name).PRESETS.values():
        assert set(as_flags(preset)) - read <= {"preset", "config_path"}  # those two are peeked at by name


@pytest.mark.parametrize(
    "command",
    [
        "infer",
        "score",
        "train_enhance --preset live",
        *(f"{name} --preset {preset}" for name in TRAINING_SCRIPTS for preset in ("small", "paper")),
    ],
)
def test_every_flag_has_help_that_is_a_phrase_of_its_own(command, monkeypatch):
    name, *words = command.split()
    script = importlib.import_module(name)
    parsers = []
    monkeypatch.setattr(argparse.ArgumentParser, "print_help", lambda parser, file: parsers.append(parser))
    with pytest.raises(SystemExit):
        if name in TRAINING_SCRIPTS:
            parse(script.TASK, script.PRESETS, None, [*words, "--help"])
        else:
            script.parse_args(["--help"])
    assert "usage:" in parsers[0].format_help()
    helps = {action.dest: action.help or "" for action in parsers[0]._actions}
    assert len(helps) > 10
    assert {flag: text for flag, text in helps.items() if len(text.split()) < 2 or re.match(r"(\w+: )?of ", text)} == {}


def test_no_class_line_has_a_comment_which_would_become_its_first_flags_help():
    assert not [path.name for path in SOURCE if re.search(r"(?m)^class .*:  #", path.read_text("utf-8"))]
