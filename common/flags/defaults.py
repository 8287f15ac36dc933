"""`parse`, which takes the flags' defaults from a preset, the --init_from model or the run that is resumed."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoint import ROOT, config_from, locate, read_config, require_own_network
from ..errors import UserError, print_in_main_process, require, warn_in_main_process
from .args import Args, as_flags, format_flag, own_flags, warn_if_set
from .parser import Parser, peek_flag, read_config_file
from .recorded import RecordedRun, find_recorded_run, with_recorded_flags, with_recorded_model


def _preset_defaults(task: str, presets: dict[str, Args], name: str | None, init_from: str | None) -> Args:
    """A copy of the preset `name`, or else of the first that fits --init_from, with that model's own config."""
    require(name is None or name in presets, f"--preset must be one of {', '.join(presets)}, not {name!r}")
    if not init_from:
        name = name or next(iter(presets))
        return replace(presets[name], preset=name)

    stored = read_config(init_from, task)
    fitting = [key for key, preset in presets.items() if preset.network.__name__ == stored["model"]]
    problem = f"--init_from {init_from} holds a {stored['model']}, for which"
    if not fitting:
        raise UserError(f"{problem} this script does not train")
    name = name or fitting[0]
    if name not in fitting and f"{name}_v1" in fitting:  # the preset had that network in release 0.1
        name = f"{name}_v1"
    require(name in fitting, f"{problem} use --preset {fitting[0]}")
    require_own_network(init_from, presets[name].network)
    return replace(presets[name], preset=name, model=config_from(presets[name].network, stored["settings"]))


def _preset_meant(presets: dict[str, Args], words: list[str], run: RecordedRun | None) -> str | None:
    """--preset, else the run's, else None. For a run that began with release 0.1's network, it is NAME_v1."""
    name = peek_flag(words, "preset")
    if not run:
        return name
    if not name and run.flags.get("preset") in presets:
        name = run.flags["preset"]
    earlier = f"{name or next(iter(presets))}_v1"
    if earlier in presets:
        is_from_first_release = not run.network  # which recorded only the preset
        began_with_it = is_from_first_release and f"{run.flags.get('preset')}_v1" == earlier
        if began_with_it or run.network == presets[earlier].network.__name__:
            return earlier
    return name


def _needs_earlier_starter(
    current: dict[str, Any], earlier: dict[str, Any], presets: dict[str, Args], words: list[str], preset: str | None
) -> bool:
    """Whether a command was written for release 0.1's starter model, which is another network than today's.

    `current` and `earlier` are the two models' config.json.
    """
    networks = {name: args.network.__name__ for name, args in presets.items()}
    if preset:
        return networks.get(preset) == earlier["model"]
    if current["model"] not in networks.values():  # a script that was copied before today's network existed
        return True
    for name in earlier["settings"]:
        value = peek_flag(words, name)
        if value is not None and value != str(current["settings"].get(name)):
            return True
    return False


def _starter_meant(init_from: str, presets: dict[str, Args], words: list[str], preset: str | None) -> str:
    """--init_from, or its release 0.1 version if it is a starter model and the command was written for that one."""
    folder = locate(init_from).resolve()
    earlier = f"pretrained/{folder.name}_v1"
    has_earlier_version = folder.parent == ROOT.resolve() / "pretrained" and (ROOT / earlier).is_dir()
    if not has_earlier_version:
        return init_from
    if _needs_earlier_starter(read_config(init_from), read_config(earlier), presets, words, preset):
        warn_in_main_process(f"this command or its run fits the earlier version of {init_from}, so {earlier} is used")
        return earlier
    return init_from


def _parse_with_defaults(defaults: Args, words: list[str], description: str | None) -> Args:
    if peek_flag(words, "max_minutes"):
        defaults = replace(defaults, max_steps=None)
    if config_path := peek_flag(words, "config_path"):  # only now is it known which flags there are
        read_config_file(Path(config_path), known=set(as_flags(defaults)))

    parser = Parser(description)
    parser.add_arguments(type(defaults), dest="training", default=defaults)
    parser.add_arguments(type(defaults.model), dest="network", default=defaults.model)
    parsed = parser.parse_args(words)
    args = replace(defaults, **own_flags(parsed.training))
    args.model = replace(defaults.model, **own_flags(parsed.network))
    return args


def _print_kept_flags(args: Args, without_record: Args) -> None:
    """Names the flags whose values come from the run's record, and not from the command or the preset."""
    others = own_flags(without_record)
    kept = {name: value for name, value in own_flags(args).items() if value != others[name]}
    if kept:
        print_in_main_process(f"Keeping the run's {', '.join(format_flag(*flag) for flag in kept.items())}.")


def parse(
    task: str,
    presets: dict[str, Args],
    description: str | None,
    words: list[str] | None = None,
    import_model: Callable[[str], str] = str,
) -> Args:
    """Reads the flags. Later ones win: the preset, the --init_from model's config, the config file, the command line.

    If the run exists, what it recorded takes the place of the first two, unless the command names another preset.
    `import_model` may turn an --init_from name that only the script knows into a model folder.
    """
    words = sys.argv[1:] if words is None else words
    if config_path := peek_flag(words, "config_path"):
        words = read_config_file(Path(config_path)) + words
    existing = find_recorded_run(words, _preset_defaults(task, presets, peek_flag(words, "preset"), None))
    preset = _preset_meant(presets, words, existing)
    run = existing if existing and existing.has_preset(preset) else None  # the run whose record gives the defaults

    init_from = peek_flag(words, "init_from")
    if run and run.last_model:
        if init_from:
            print_in_main_process(f"--init_from {init_from} is not read, because the run has weights of its own.")
        # A script takes a fine-tuned model's speakers or sources from --init_from, which may have moved or changed.
        init_from = run.last_model if run.flags.get("init_from") else None
        defaults = _preset_defaults(task, presets, preset, None)
    else:
        if run and not init_from:
            init_from = run.flags.get("init_from")
        if init_from:
            init_from = _starter_meant(import_model(init_from), presets, words, preset)
        defaults = _preset_defaults(task, presets, preset, init_from)

    if run:
        defaults = with_recorded_model(defaults, run)
    # The first pass leaves out the recorded training flags, to tell which values come from the command itself.
    args = _parse_with_defaults(defaults, words, description)
    if not args.push_to_hub:
        hub_flags = ["hub_model_id", "hub_private", "hub_strategy", "hub_every_minutes", "hub_overwrite"]
        warn_if_set(args, "without --push_to_hub", *hub_flags)
    if existing:
        without_record = args
        if run:
            defaults = with_recorded_flags(defaults, run, words)
        defaults = replace(defaults, **existing.repository_flags)  # even another preset keeps a private run private
        args = _parse_with_defaults(defaults, words, description)
        _print_kept_flags(args, without_record)
    args.preset = defaults.preset  # which is NAME_v1 where --preset NAME meant that
    args.init_from = init_from
    args.resumes = existing is not None
    args.check()
    return args
