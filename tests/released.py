"""Takes a released tree from history, lists what it offered, and says what of that another tree lacks.

`offered` and `missing` each run this file in a fresh interpreter, which sees only the tree that it is asked about.
Names are looked up by import and getattr, since an old one may be served by a forwarder and have no source.

The modules of package/ import only as part of the wheel. To check those:

    listing = offered(as_installed(tree, folder), PACKAGE)
    assert missing(listing, site_packages) == []
"""

import argparse
import ast
import contextlib
import importlib
import inspect
import io
import json
import multiprocessing
import runpy
import shutil
import subprocess
import symtable
import sys
import tarfile
import textwrap
from functools import cache
from pathlib import Path
from unittest import SkipTest
from unittest.mock import patch

RELEASES = ["a3166c3"]  # 0.1.0. Add each release's commit, and never remove one.
ROOT = Path(__file__).parents[1]
PACKAGE = ["fivefold", "fivefold.api", "fivefold.__main__"]
SLOW_IMPORTS = ["torch", "torchaudio", "accelerate.commands.config.config_args", "simple_parsing", "av"]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}


def extract(commit, folder):
    """Writes the tree of a commit into a folder, or skips the test if this clone lacks the commit."""
    if not shutil.which("git"):
        raise SkipTest(f"needs git, to take release {commit} from history")
    git = ["git", "-C", str(ROOT)]
    if subprocess.run([*git, "cat-file", "-e", f"{commit}^{{commit}}"], capture_output=True).returncode:
        raise SkipTest(f"this clone lacks release {commit}: fetch the whole history")
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output([*git, "archive", commit]))) as archive:
        archive.extractall(folder, filter="data")
    return folder


def as_installed(tree, folder):
    """Lays a released tree out under `folder` as its wheel does."""
    shutil.copytree(tree, folder / "fivefold")
    shutil.copytree(tree / "package", folder / "fivefold", dirs_exist_ok=True)
    return folder


def modules_of(tree):
    """The names of the scripts and of all modules that can be imported in a checkout."""
    paths = sorted(tree.glob("*.py"))
    for folder in ("common", "models", "tasks", "benchmarks"):
        paths += sorted((tree / folder).rglob("*.py"))
    return [".".join(path.relative_to(tree).with_suffix("").parts).removesuffix(".__init__") for path in paths]


def offered(tree, modules):
    """For each module in `tree`: its names, with their parameters and members, and its flags if it is a command."""
    return in_fresh_interpreter("list", modules, tree)


def missing(listing, tree, python=sys.executable):
    """A line for each thing in a listing that the modules in `tree` no longer offer."""
    return in_fresh_interpreter("check", listing, tree, python)


def in_fresh_interpreter(action, question, tree, python=sys.executable):
    command = [python, __file__, action]
    result = subprocess.run(command, input=json.dumps(question), cwd=tree, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


# Reading a live module. Listing and checking both use these.


def parameters_of(function):
    return [
        {"name": name, "kind": parameter.kind.name, "optional": parameter.default is not parameter.empty}
        for name, parameter in inspect.signature(function).parameters.items()
    ]


@cache
def declared_members(cls):
    """What the source of one class declares: methods, class attributes, fields, buffers and attributes of `self`."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    except (OSError, TypeError):  # a built-in class
        return set()
    names = set()
    for statement in definition.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.add(statement.name)
        else:
            names |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and is_assigned(node)}
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute) and is_assigned(node) and ast.unparse(node.value) == "self":
            names.add(node.attr)
        is_buffer = isinstance(node, ast.Call) and ast.unparse(node.func) == "self.register_buffer"
        if is_buffer and isinstance(node.args[0], ast.Constant):
            names.add(node.args[0].value)
    return names


def is_assigned(node):
    return isinstance(node.ctx, ast.Store)


def flags_of(module, words):
    """Runs a command with --help, and reads every spelling of every flag from the parser that would have printed it."""
    with (
        patch.object(sys, "argv", [module, *words.split()]),
        patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    if not print_help.called:
        return []
    actions = print_help.call_args.args[0]._actions
    return [name for action in actions for name in action.option_strings or [action.dest.rpartition(".")[2]]]


# Listing a released tree.


def list_module(name):
    module = importlib.import_module(name)
    source = Path(module.__file__).read_text("utf-8")
    symbols = symtable.symtable(source, name, "exec").get_symbols()
    own = [symbol.get_name() for symbol in symbols if symbol.is_assigned() and symbol.get_name() in vars(module)]
    if hasattr(module, "PRESETS"):
        commands = [f"--preset {preset} --help" for preset in module.PRESETS]
    else:
        commands = ["--help"] if "Parser(__doc__)" in source else []
    return {
        "names": {key: describe(getattr(module, key)) for key in own},
        "flags": {words: flags_of(name, words) for words in commands},
    }


def describe(value):
    """What a library defines, such as the members of nn.Module, is left out."""
    if not callable(value) or not is_in_tree(value):
        return {}
    if not inspect.isclass(value):
        return {"parameters": parameters_of(value)}
    bases = [base for base in value.__mro__ if is_in_tree(base)]
    names = sorted({name for base in bases for name in declared_members(base)} - {"__init__"})
    members = {name: getattr(value, name, None) for name in names}
    found = {"members": {name: {} if inspect.isclass(member) else describe(member) for name, member in members.items()}}
    if any("__init__" in vars(base) or "__new__" in vars(base) for base in bases):
        found["parameters"] = parameters_of(value)
    return found


def is_in_tree(value):
    module = sys.modules.get(getattr(value, "__module__", None))
    return Path.cwd() in Path(getattr(module, "__file__", None) or "/").parents


# Checking today's tree.


def check_module(name, listed):
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        return [f"{name} cannot be imported: {error}"]
    problems = []
    for key, then in listed["names"].items():
        try:
            value = getattr(module, key)
        except (AttributeError, ImportError):  # the second from a forwarder that leads nowhere
            problems.append(f"{name}.{key} is gone")
        else:
            problems += check_value(f"{name}.{key}", then, value)
    for words, flags in listed["flags"].items():
        today = flags_of(name, words)
        problems += [f"{name} {words} lacks {flag}" for flag in flags if flag not in today]
    return problems


def check_value(label, then, value):
    if "members" in then and not inspect.isclass(value):
        return [f"{label} is no longer a class"]
    if "parameters" in then and not callable(value):
        return [f"{label} can no longer be called"]
    problems = []
    if "parameters" in then:
        problems += [f"{label}() {problem}" for problem in check_parameters(then["parameters"], parameters_of(value))]
    for name, member in then.get("members", {}).items():
        if hasattr(value, name):
            problems += check_value(f"{label}.{name}", member, getattr(value, name))
        elif not any(name in declared_members(base) for base in value.__mro__):
            problems.append(f"{label}.{name} is gone")
    return problems


def check_parameters(then, now):
    def by_name(parameters):
        """The names of *args and **kwargs mean nothing to a caller."""
        return {VARIADIC.get(parameter["kind"], parameter["name"]): parameter for parameter in parameters}

    def positional(parameters):
        return [name for name, parameter in parameters.items() if parameter["kind"] in POSITIONAL]

    then = by_name(then)
    now = by_name(now)
    for name, parameter in then.items():
        if name not in now:
            yield f"lost the parameter {name}"
        elif parameter["optional"] and not now[name]["optional"]:
            yield f"lost the default of {name}"
        elif now[name]["kind"] == "POSITIONAL_ONLY" and parameter["kind"] != "POSITIONAL_ONLY":
            yield f"no longer takes {name} by keyword"
    for name, parameter in now.items():
        if name not in then and not parameter["optional"] and parameter["kind"] not in VARIADIC:
            yield f"has the new parameter {name} without a default"
    for index, name in enumerate(positional(then)):
        if name in now and positional(now)[index : index + 1] != [name]:
            yield f"no longer takes {name} in position {index + 1}"
            break  # those after it have moved too


def check_all(listing):
    """Checks each script as the first module of the tree to be imported, and then everything in one process.

    A forwarder is installed by an import, so it could serve a script in one order and not in the other.
    """
    scripts = [name for name in listing if Path(f"{name}.py").exists()]
    if "common" in listing:
        for library in SLOW_IMPORTS:  # once, and not in every fork
            importlib.import_module(library)
    first = []
    for name in scripts:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            first += pool.apply(check_module, (name, listing[name] | {"flags": {}}))
    problems = []
    for name in sorted(listing, key=lambda name: name in scripts):
        problems += check_module(name, listing[name])
    return problems + [f"{problem}, when the script is imported first" for problem in first if problem not in problems]


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())
    question = json.load(sys.stdin)
    answer = {name: list_module(name) for name in question} if sys.argv[1] == "list" else check_all(question)
    print(json.dumps(answer))
