"""`parse`: a script's flags, from its preset, a stored model or run, a config file and the command line."""

import argparse
import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import simple_parsing
import yaml

from . import checkpoint
from .args import TrainArgs, as_flags, expand_home, format_flag, own_flags, peek_flag, warn_if_set
from .audio import open_sound
from .errors import UserError, as_user_error, first_line, print_in_main_process, require, warn_in_main_process
from .run.logs import History
from .run.state import restore_backup

Args = TypeVar("Args", bound=TrainArgs)
# Flags that belong to one command or one machine, and are never taken from a run's record.
_NOT_KEPT = {
    *("output_dir", "config_path", "preset", "resume_from", "init_from", "dry_run"),
    *("num_workers", "num_threads", "preview", "report", "push_to_hub", "hub_overwrite"),
}
_BUDGET = {"max_steps", "max_minutes"}
_RETIRED = "_v1"  # in release 0.2's config files and records, this ends the name of a preset with a retired network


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


def read_config_file(path: Path) -> dict[str, Any]:
    """The values in a YAML or JSON file, by the names of their flags."""
    load = json.loads if path.suffix.lower() == ".json" else partial(yaml.load, Loader=_TextLoader)
    try:
        content = load(path.read_bytes()) or {}
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} is not valid JSON or YAML: {first_line(error)}") from None
    require(isinstance(content, dict), f"{path} must map flag names to values")
    values = {str(key).replace("-", "_"): value for key, value in content.items()}
    if values.pop("data_version", None):  # a flag of release 0.2
        warn_in_main_process(
            f"data_version has no effect, as all audio is read by one set of rules: delete it from {path}"
        )
    return values


def _as_words(values: dict[str, Any]) -> list[str]:
    """A config file's values as command-line words, so that they get the same checks as flags."""
    words = []
    for name, value in values.items():
        if isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif value is not None:
            words += [f"--{name}", str(value)]
    return words


def _with_values(group: Any, recorded: dict[str, Any], names: set[str]) -> Any:
    """A copy of a dataclass in which the fields called `names` have their recorded values.

    A field that the record lacks was added after the run began. It gets the dataclass's default and not the preset's
    value, since that default behaves as the code did without the field.
    """
    changes = {}
    for item in fields(group):
        if item.name not in names:
            continue
        current = getattr(group, item.name)
        if item.name in recorded:
            value = recorded[item.name]
            # JSON has no tuples or paths, so a value that equals the record is left as it is.
            if value != json.loads(json.dumps(current, default=str)):
                changes[item.name] = tuple(value) if isinstance(value, list) and type(current) is not list else value
        elif item.default is not MISSING:
            changes[item.name] = item.default
        elif item.default_factory is not MISSING:
            changes[item.name] = item.default_factory()
    return replace(group, **changes)


def _find_run(words: list[str], preset: TrainArgs) -> History:
    """The history of the run that this command resumes. With --hub_strategy checkpoint, it may come from the Hub."""

    def value(name: str) -> Any:
        return peek_flag(words, name, bare="true") or getattr(preset, name)

    def is_on(name: str) -> bool:
        return str(value(name)).lower() in simple_parsing.utils.TRUE_STRINGS

    output_dir = Path(value("output_dir"))
    has_backup = is_on("push_to_hub") and value("hub_strategy") == "checkpoint"
    if has_backup and output_dir != Path() and not is_on("dry_run"):
        restore_backup(output_dir, value("hub_model_id"), preset)
    return History.read(output_dir, Path(value("resume_from")) if value("resume_from") else None)


def _model_defaults(task: str, presets: list[Args], name: str | None, init_from: str) -> Args:
    """The preset `name`, or else the first that has the network of --init_from, with that model's settings."""
    stored = checkpoint.read_config(init_from, task)
    fitting = [preset for preset in presets if preset.network.__name__ == stored["model"]]
    problem = f"--init_from {init_from} holds a {stored['model']}, for which"
    require(fitting, f"{problem} this script does not train")
    chosen = [preset for preset in fitting if name in (None, preset.preset)]
    require(chosen, f"{problem} use --preset {fitting[0].preset}")
    checkpoint.require_own_network(init_from, chosen[0].network)
    return replace(chosen[0], init_from=init_from, model=checkpoint.config_from(chosen[0].network, stored["settings"]))


def _run_defaults(presets: list[Args], name: str, history: History) -> Args:
    """The preset `name` with the network and the settings of a run, including those that are no flags."""
    entry = history.at(history.step)
    last = history.folder / "last"
    has_model = (last / checkpoint.WEIGHTS).is_file()  # a kill can come between the first checkpoint and last/
    stored = checkpoint.read_config(str(last)) if has_model else {"model": entry.get("network"), "settings": {}}
    named = [preset for preset in presets if preset.preset == name]
    preset = next((preset for preset in named if preset.network.__name__ == stored["model"]), named[0])
    settings = dict(entry["flags"])
    if has_model and preset.network.__name__ == stored["model"]:
        checkpoint.require_own_network(str(last), preset.network)
        settings |= {key: value for key, value in stored["settings"].items() if checkpoint.PATH_ALIAS not in str(value)}
    # Scripts take speakers or sources from --init_from, and the original may have moved or changed.
    init_from = str(last) if has_model and entry["flags"].get("init_from") else None
    names = {item.name for item in fields(preset.model) if item.metadata.get("cmd", True) or item.name in settings}
    return replace(preset, model=_with_values(preset.model, settings, names), init_from=init_from)


def parse(
    task: str,
    presets: dict[str, Args],
    description: str | None,
    words: list[str] | None = None,
    import_model: Callable[[str], str] = str,
    retired: Mapping[str, Any] | None = None,
) -> Args:
    """Reads the flags. Later ones win: the preset, --init_from's settings or the run's record, the file, the command.

    `import_model` turns a name such as that of released weights into a model folder.
    `retired` has the fields that replace the first preset's where a stored run or model names that network.
    """
    words = sys.argv[1:] if words is None else words
    config_path = peek_flag(words, "config_path")
    in_file = read_config_file(Path(config_path)) if config_path else {}
    words = _as_words(in_file) + words
    given = {word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")}
    asked_for = peek_flag(words, "preset")
    name = asked_for.removesuffix(_RETIRED) if asked_for and retired else asked_for
    require(name is None or name in presets, f"--preset must be one of {', '.join(presets)}, not {name!r}")
    choices = [replace(preset, preset=key) for key, preset in presets.items()]
    if retired:
        choices.append(replace(choices[0], **retired))
    defaults = next(preset for preset in choices if name in (None, preset.preset))

    # A run's record holds, unless the command names another preset.
    history = _find_run(words, defaults)
    recorded = history.at(history.step)["flags"] if history.entries else {}
    run_preset = recorded.get("preset", defaults.preset).removesuffix(_RETIRED)
    follows_record = bool(recorded) and name in (None, run_preset)
    init_from = peek_flag(words, "init_from")
    if follows_record:
        defaults = _run_defaults(choices, run_preset if run_preset in presets else defaults.preset, history)
        if recorded.get("init_from") and not defaults.init_from:  # it was killed before it wrote last/
            base = _model_defaults(task, [defaults], None, import_model(init_from or recorded["init_from"]))
            defaults = replace(base, model=replace(base.model, **own_flags(defaults.model)))
        elif init_from:
            print_in_main_process(f"--init_from {init_from} is not read, because the run has weights of its own.")
    elif init_from:
        defaults = _model_defaults(task, choices, name, import_model(init_from))
    if retired and name != asked_for:
        problem = f"the preset {asked_for} only resumes or fine-tunes a model that has its network"
        require(defaults.network is retired["network"], f"{problem}: give the preset {name} to train a new one")
    if "max_minutes" in given:
        defaults = replace(defaults, max_steps=None)

    without_record = own_flags(defaults)
    if follows_record:  # a budget in the command replaces the whole recorded one
        left_out = _NOT_KEPT | _BUDGET if given & _BUDGET else _NOT_KEPT
        defaults = _with_values(defaults, recorded, without_record.keys() - left_out)
    if recorded:  # the latest repository holds at any step and preset, and only a command can ask for a public one
        latest = history.entries[-1]["flags"]
        repository: dict[str, Any] = {key: latest.get(key) or None for key in ("hub_model_id", "hub_private")}
        defaults = replace(defaults, resumes=True, **repository)
    for key in in_file:  # the network, and so the list of flags, is known only here
        require(key in as_flags(defaults), f"{config_path} has the unknown key {key!r} (--help lists the flags)")

    parser = Parser(description)
    parser.add_arguments(type(defaults), dest="training", default=defaults)
    parser.add_arguments(type(defaults.model), dest="network", default=defaults.model)
    parsed = parser.parse_args(words)
    args = replace(defaults, **own_flags(parsed.training))
    args.model = replace(defaults.model, **own_flags(parsed.network))
    args.preset = defaults.preset
    args.init_from = defaults.init_from
    args.commits = dict(history.at(history.step).get("dataset_commits", {})) if recorded else {}

    not_given = {key: value for key, value in own_flags(defaults).items() if key not in given}
    kept = [format_flag(key, value) for key, value in not_given.items() if value != without_record[key]]
    if kept:
        print_in_main_process(f"Keeping the run's {', '.join(kept)}.")
    if not args.push_to_hub:
        warn_if_set(args, "without --push_to_hub", *(key for key in without_record if "hub_" in key and key in given))
    args.check()
    for path in args.preview:
        with as_user_error(f"--preview {path} cannot be read"):
            open_sound(path)
    return args
