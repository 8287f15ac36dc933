"""The flags that all training scripts take, and how presets, checkpoints and config files feed them."""

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import simple_parsing
import yaml
from simple_parsing import field as flag

from .audio import open_sound
from .checkpoint import ROOT, config_from, locate, read_config
from .errors import UserError, as_user_error, first_line, require, warn_in_main_process


def without_flag() -> Any:
    """A dataclass field that each preset sets, and the command line cannot."""
    return flag(default=None, cmd=False)


@dataclass
class DataArgs:
    """Where the audio comes from."""

    # the audio: one or more folders, Hub dataset ids or tables, or demo for synthetic audio;
    # SOURCE:CONFIG:SPLIT gives one of them a configuration and a split of its own
    dataset: list[str] = field(default_factory=list)
    dataset_config: str | None = None  # name of the Hub dataset's configuration
    # split to take, or several joined by +, each with an optional [START:STOP] in rows or per cent
    # (default: train for training, test for scoring)
    dataset_split: str | None = None
    # which column of a Hub dataset plays which role, such as clean=target noisy=input speaker=speaker_id
    columns: list[str] = field(default_factory=list)
    # regular expression whose groups take the speaker from a file's path; files that it does not match are left out
    speaker_pattern: str | None = field(default=None, kw_only=True)


@dataclass
class TrainArgs(DataArgs):
    """Training. The defaults shown are those of the chosen preset."""

    network: Any = without_flag()  # the network's class
    model: Any = without_flag()  # the network's config: a dataclass whose fields become flags too
    objective: Any = without_flag()  # the function that differs between presets, usually the loss

    output_dir: Path = Path()  # the run folder (required); running the same command again resumes it
    preset: str = "small"  # set of defaults, such as small, which learns in minutes, or paper, the published system
    config_path: Path | None = None  # YAML or JSON file of flags, which the command line overrides
    # validation audio, given like --dataset (default: a fixed part of --dataset is held out)
    valid_dataset: list[str] = field(default_factory=list)
    valid_share: float = 0.05  # fraction of the audio that is held out when there is no --valid_dataset

    max_steps: int | None = None  # stop after this many optimiser steps
    # stop after this many minutes of training; without --max_steps it removes the preset's step limit
    max_minutes: float | None = None
    batch_size: int = 8  # examples in each process's batch
    segment_seconds: float = 1.5  # length of a training example, in seconds
    # 0 samples all audio equally often, and 1 all speakers (in separation, all data sets) equally often
    balance: float = 0.0
    optimizer: Literal["muon", "adam", "adamw"] = "muon"  # muon (AdamW for all but matrices), adam or adamw
    learning_rate: float = 1e-3  # peak learning rate
    betas: tuple[float, float] = (0.9, 0.98)  # Adam's two moment decays; the first is also Muon's momentum
    weight_decay: float = 0.0  # weight decay, which is decoupled for muon and adamw
    warmup_steps: int = 30  # steps over which the learning rate rises linearly to its peak
    decay_share: float = 0.5  # last fraction of the run, over which the learning rate falls linearly to zero
    clip_norm: float = 1.0  # clip the gradient to this norm; 0 turns clipping off
    gradient_accumulation_steps: int = 1  # batches whose gradients are averaged for each optimiser step
    # no, bf16 or fp16 for the forward pass (default: Accelerate's setting, else bf16 where the hardware has it)
    mixed_precision: Literal["no", "bf16", "fp16"] | None = None
    compile: bool = False  # compile the model with torch.compile, which makes the first steps slow
    seed: int = 0  # random seed for the initial weights, the order of the data and its augmentation
    num_workers: int | None = None  # data loader processes (default: 4 with a GPU, else 0)
    num_threads: int | None = None  # CPU threads for each process (default: all cores, shared among the processes)

    log_every: int = 25  # log the training losses every N optimiser steps
    save_every: int = 500  # save a checkpoint every N optimiser steps, and after each validation
    eval_every: int = 1000  # validate every N optimiser steps, and at the end
    max_eval_files: int = 24  # validate on at most this many files
    keep_checkpoints: int = 2  # number of the latest checkpoints to keep for resuming
    resume_from: Path | None = None  # go back to this file in a run's checkpoints/ folder
    init_from: str | None = None  # fine-tune these weights: a run or model folder, a Hub id, or released weights
    push_to_hub: bool = False  # upload the best model to the Hugging Face Hub at the end
    hub_model_id: str | None = None  # Hub repository to upload to (default: the run folder's name, in your account)
    hub_private: bool = False  # create the Hub repository as private

    report: bool = field(default=True, kw_only=True)  # write report.html; --report false skips it
    # audio files of your own whose first 8 s are run through the model at each validation, for the report
    preview: list[Path] = field(default_factory=list, kw_only=True)
    # number of validations from across the run whose model and audio are kept in snapshots/
    keep_snapshots: int = field(default=4, kw_only=True)
    # print the speakers or sources that are found in the data, and stop before decoding anything
    dry_run: bool = field(default=False, kw_only=True)
    # rules by which audio is found and decoded: 1 for those of release 0.1.0, or 2
    # (default: 2, or those with which the run began)
    data_version: int | None = field(default=None, kw_only=True)

    @property
    def segment_samples(self) -> int:
        return round(self.segment_seconds * self.model.sample_rate)

    def check(self) -> None:
        """Refuses values that cannot work. A script extends it for its own flags."""
        require(self.dataset, "--dataset is required: a folder, a Hub dataset id, or demo")
        require(self.output_dir != Path(), "--output_dir is required: a folder of its own for this run")
        is_unicode = not re.search("[\ud800-\udfff]", str(self.output_dir))  # which is how Python keeps other bytes
        require(is_unicode, "--output_dir must have a name in UTF-8, which TensorBoard needs")
        require_positive(self, "max_steps", "max_minutes", "batch_size", "segment_seconds", "learning_rate")
        require_positive(self, "gradient_accumulation_steps", "num_threads", "max_eval_files")
        require_positive(self, "log_every", "save_every", "eval_every", "keep_checkpoints")
        require(
            self.valid_share < 1 and self.decay_share <= 1, "--valid_share must be under 1, --decay_share at most 1"
        )
        require(max(self.betas) < 1, "--betas must be under 1")
        require(self.segment_seconds >= 0.01, "--segment_seconds must be at least 0.01")
        require(self.seed < 2**32, f"--seed must be under {2**32}")
        require(self.data_version in (None, 1, 2), "--data_version must be 1 or 2")
        if not self.push_to_hub:
            warn_if_set(self, "without --push_to_hub", "hub_model_id", "hub_private")
        for path in self.preview:
            with as_user_error(f"--preview {path} cannot be read"):
                open_sound(path)

        # Every number must be finite, and not negative unless its field's metadata has "signed".
        signed = {item.name for item in fields(self) if item.metadata.get("signed")}
        for name, value in as_flags(self).items():
            values = value if isinstance(value, list | tuple) else [value]
            for number in values:
                if isinstance(number, int | float):
                    require(math.isfinite(number) and (number >= 0 or name in signed), f"--{name} cannot be {number}")


Args = TypeVar("Args", bound=TrainArgs)


def require_positive(args: object, *names: str) -> None:
    """Refuses each of these flags if it is set and not above zero."""
    for name in names:
        value = getattr(args, name)
        require(value is None or value > 0, f"--{name} must be above zero, not {value}")


def warn_if_set(args: object, circumstance: str, *names: str) -> None:
    """Warns that each of these flags has no effect in this circumstance, if it differs from its field's default."""
    for name in names:
        if getattr(args, name) != getattr(type(args), name, []):  # the class has no attribute for an empty list
            warn_in_main_process(f"--{name} has no effect {circumstance}")


def own_flags(group: Any) -> dict[str, Any]:
    """The values of those fields of a dataclass that are flags."""
    return {item.name: getattr(group, item.name) for item in fields(group) if item.metadata.get("cmd", True)}


def as_flags(args: TrainArgs) -> dict[str, Any]:
    """The values of all flags, the network's included."""
    return own_flags(args) | own_flags(args.model)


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


def peek_flag(words: list[str], name: str) -> str | None:
    """One flag's value, for the flags that decide the defaults of the others."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", dest="value", nargs="?")
    return parser.parse_known_args([expand_home(word) for word in words])[0].value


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
    return replace(presets[name], preset=name, model=config_from(presets[name].network, stored["settings"]))


def _settings_kept_on_resume(args: Any, words: list[str]) -> dict[str, Any]:
    """For a run that exists, the recorded value of each field whose metadata has "kept_on_resume".

    A run that is older than such a field gets the field's own default, whatever the preset now says.
    """
    kept = [item for item in fields(args) if item.metadata.get("kept_on_resume")]
    recorded = _recorded_flags(words) if kept else {}
    return {item.name: recorded.get(item.name, item.default) for item in kept if recorded}


def _recorded_flags(words: list[str]) -> dict[str, Any]:
    """The flags of the run that this command resumes. Empty for a new run."""
    return dict(_recorded_run(words).get("flags", {}))


def _recorded_run(words: list[str]) -> dict[str, Any]:
    """The run.json of the run that this command resumes. Empty for a new run."""
    output_dir = peek_flag(words, "output_dir")
    resume_from = peek_flag(words, "resume_from")
    folders = [Path(resume_from).parent.parent] if resume_from else []
    folders += [Path(output_dir)] if output_dir else []
    for folder in folders:
        path = folder.expanduser() / "run.json"
        if path.is_file():
            with as_user_error(f"{path} is damaged"):
                recorded = json.loads(path.read_bytes())
                return recorded | {"flags": dict(recorded["flags"])}
    return {}


def _preset_meant(presets: dict[str, Args], words: list[str]) -> str | None:
    """--preset, or else None. For a run that began with release 0.1's network, it is that preset's NAME_v1."""
    name = peek_flag(words, "preset")
    earlier = f"{name or next(iter(presets))}_v1"
    recorded = _recorded_run(words)
    if recorded and earlier in presets:
        earlier_network = presets[earlier].network.__name__
        # Release 0.1 recorded only the preset.
        began_with_it = "network" not in recorded and f"{recorded['flags']['preset']}_v1" == earlier
        if began_with_it or recorded.get("network") == earlier_network:
            return earlier
    return name


def _needs_earlier_starter(
    current: dict[str, Any], earlier: dict[str, Any], presets: dict[str, Args], words: list[str]
) -> bool:
    """Whether a command was written for release 0.1's starter model, which is another network than today's.

    `current` and `earlier` are the two models' config.json.
    """
    networks = {name: preset.network.__name__ for name, preset in presets.items()}
    if preset := peek_flag(words, "preset") or _recorded_flags(words).get("preset"):
        return networks.get(preset) == earlier["model"]
    if current["model"] not in networks.values():  # a script that was copied before today's network existed
        return True
    for name in earlier["settings"]:
        value = peek_flag(words, name)
        if value is not None and value != str(current["settings"].get(name)):
            return True
    return False


def _starter_meant(init_from: str, presets: dict[str, Args], words: list[str]) -> str:
    """--init_from, or its release 0.1 version if it is a starter model and the command was written for that one."""
    folder = locate(init_from).resolve()
    earlier = f"pretrained/{folder.name}_v1"
    has_earlier_version = folder.parent == ROOT.resolve() / "pretrained" and (ROOT / earlier).is_dir()
    if has_earlier_version and _needs_earlier_starter(read_config(init_from), read_config(earlier), presets, words):
        warn_in_main_process(f"this command or its run fits the earlier version of {init_from}, so {earlier} is used")
        return earlier
    return init_from


def parse(
    task: str,
    presets: dict[str, Args],
    description: str | None,
    words: list[str] | None = None,
    import_model: Callable[[str], str] = str,
) -> Args:
    """Reads the flags. Later ones win: the preset, the --init_from model's config, the config file, the command line.

    `import_model` may turn an --init_from name that only the script knows into a model folder.
    """
    words = sys.argv[1:] if words is None else words
    config_path = peek_flag(words, "config_path")
    if config_path:
        words = read_config_file(Path(config_path)) + words
    init_from = peek_flag(words, "init_from")
    init_from = _starter_meant(import_model(init_from), presets, words) if init_from else None

    defaults = _preset_defaults(task, presets, _preset_meant(presets, words), init_from)
    defaults = replace(defaults, **_settings_kept_on_resume(defaults, words))
    defaults.model = replace(defaults.model, **_settings_kept_on_resume(defaults.model, words))
    if peek_flag(words, "max_minutes"):
        defaults.max_steps = None
    if config_path:  # only now is it known which flags there are
        read_config_file(Path(config_path), known=set(as_flags(defaults)))

    parser = Parser(description)
    parser.add_arguments(type(defaults), dest="training", default=defaults)
    parser.add_arguments(type(defaults.model), dest="network", default=defaults.model)
    parsed = parser.parse_args(words)
    args = replace(defaults, **own_flags(parsed.training))
    args.model = replace(defaults.model, **own_flags(parsed.network))
    args.init_from = init_from
    args.check()
    return args
