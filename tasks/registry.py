"""The tasks, by name. A task's code is imported only when it is asked for.

tasks/TASK/inference.py defines `CONTRACT`, `Options` and `make_job(model, options)`, and may define `trial`.
tasks/TASK/scoring.py defines `Options` and `make_test(systems, options)`.
The fields of an `Options` are the task's flags, and their comments are the text of --help.
"""

from dataclasses import fields
from importlib import import_module
from typing import Any, Literal

from common.errors import require
from common.flags import Parser

TASKS = ("enhance", "separate", "bwe", "vqvae", "svc")
Part = Literal["inference", "scoring"]
Flags = dict[str, Any]  # values of the tasks' flags, by name


def task_module(task: str, part: Part) -> Any:
    require(task in TASKS, f"the tasks are {', '.join(TASKS)}, not {task!r}")
    return import_module(f"{__package__}.{task}.{part}")


def flag_names(options_class: type) -> list[str]:
    return [field.name for field in fields(options_class) if field.metadata.get("cmd", True)]


def select(options_class: type, flags: Flags, **others: Any) -> Any:
    """An instance of `options_class`, with those of the `flags` that it declares."""
    return options_class(**{name: flags[name] for name in flag_names(options_class) if name in flags}, **others)


def default_flags(part: Part) -> Flags:
    """Every task's flags, with their defaults."""
    classes = [task_module(task, part).Options for task in TASKS]
    return {name: getattr(options(), name) for options in classes for name in flag_names(options)}


def unread_flags(flags: Flags, readers: list[type], part: Part) -> list[str]:
    """The flags that differ from their defaults, although none of the classes `readers` declares them."""
    others = flags.keys() - {name for options in readers for name in flag_names(options)}
    defaults = default_flags(part) if others else {}
    return sorted(name for name in others if flags[name] != defaults[name])


def parse_command(command: type, part: Part, description: str | None, words: list[str] | None) -> tuple[Any, Flags]:
    """Reads a command's own flags, which are the fields of the dataclass `command`, and those of every task."""
    parser = Parser(description)
    parser.add_arguments(command, dest="command")

    # --help has a group for each class that declares flags. What tasks share is in a base class, and is listed once.
    groups: dict[str, list[str]] = {}
    declared: set[str] = set()
    for task in TASKS:
        for options in reversed(task_module(task, part).Options.__mro__[:-1]):  # all but `object`
            names = [name for name in flag_names(options) if name not in declared]
            if names:
                group = parser.add_arguments(options, dest=task if options.__name__ == "Options" else options.__name__)
                group.fields = [field for field in group.fields if field.name in names]
                groups[group.dest] = names
                declared.update(names)

    parsed = vars(parser.parse_args(words))
    return parsed["command"], {name: getattr(parsed[group], name) for group, names in groups.items() for name in names}
