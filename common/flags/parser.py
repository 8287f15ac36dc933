"""Reading a command line and a config file."""

import argparse
import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import simple_parsing
import yaml

from ..errors import UserError, first_line, require


def expand_home(word: str) -> str:
    """Expands a leading ~ in a value or in --flag=value. A shell does neither in a config file, nor after the =."""
    flag_name, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    return flag_name + equals + os.path.expanduser(value)


class _HelpFormatter(simple_parsing.SimpleHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        """Adds a flag's default to its help, unless the help explains it or there is none."""
        text = action.help or ""
        if "(default:" in text or "(required)" in text or action.default in (None, []):
            return text
        return super()._get_help_string(action)


class Parser(simple_parsing.ArgumentParser):
    """Takes both --snake_case and --kebab-case, and reports a mistake in one line."""

    def __init__(self, description: str | None = None) -> None:
        dashes = simple_parsing.DashVariant.UNDERSCORE_AND_DASH
        super().__init__(
            description=description,
            formatter_class=_HelpFormatter,
            add_option_string_dash_variants=dashes,
            allow_abbrev=False,
        )

    def parse_known_args(self, args: Any = None, *others: Any, **options: Any) -> Any:
        words = sys.argv[1:] if args is None else args
        return super().parse_known_args([expand_home(word) for word in words], *others, **options)

    def error(self, message: str) -> Any:
        raise UserError(f"{message} (--help lists the flags)")


class _TextLoader(yaml.SafeLoader):
    """Keeps YAML's scalars as they are written, for each flag to read by its own type. `no` and `007` stay text."""

    def construct_as_written(self, node: yaml.ScalarNode) -> str:
        if node.value.startswith("0x"):
            return str(self.construct_yaml_int(node))
        return {"on": "true", "off": "false"}.get(node.value.lower(), node.value)


for _tag in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _TextLoader.construct_as_written)


def read_config_file(path: Path, known: set[str] | None = None) -> list[str]:
    """Turns a config file into command-line words, so that its values get the same checks as flags."""
    load = json.loads if path.suffix.lower() == ".json" else partial(yaml.load, Loader=_TextLoader)
    try:
        values = load(path.read_bytes()) or {}
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} is not valid JSON or YAML: {first_line(error)}") from None
    require(isinstance(values, dict), f"{path} must map flag names to values")
    words = []
    for key, value in values.items():
        name = str(key).replace("-", "_")
        require(known is None or name in known, f"{path} has the unknown key {key!r} (--help lists the flags)")
        if isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif value is not None:
            words += [f"--{name}", str(value)]
    return words


def peek_flag(words: list[str], name: str, bare: str | None = None) -> str | None:
    """One flag's value, for the flags that decide the defaults of the others. `bare` stands for a missing value."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", dest="value", nargs="?", const=bare)
    return parser.parse_known_args([expand_home(word) for word in words])[0].value
