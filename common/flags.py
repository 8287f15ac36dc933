"""The flags that all training scripts take, and how presets, checkpoints and config files feed them."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import simple_parsing
import yaml
from simple_parsing import field as flag

from .checkpoint import config_from, read_config
from .errors import UserError, first_line, require


@dataclass
class DataArgs:
    """Where the audio comes from."""

    # Folders, Hub dataset ids, parquet files, or "demo" for synthetic audio.
    dataset: list[str] = field(default_factory=list)
    dataset_config: str | None = None  # configuration of a Hub dataset
    dataset_split: str | None = None  # split of a Hub dataset (default: train for training, test for scoring)
    # Roles of a Hub dataset's columns, such as clean=target noisy=input speaker=speaker_id.
    columns: list[str] = field(default_factory=list)


@dataclass
class TrainArgs(DataArgs):
    """Training. The defaults shown are those of the chosen preset."""

    network: Any = flag(default=None, cmd=False)  # the model's class
    model: Any = flag(default=None, cmd=False)  # its config, whose fields become flags too
    objective: Any = flag(default=None, cmd=False)  # its loss function

    output_dir: Path = Path()  # the run folder; the same command resumes it
    preset: str = "small"  # a set of defaults: small or paper
    config_path: Path | None = None  # a YAML or JSON file of flags; the command line overrides it
    valid_dataset: list[str] = field(default_factory=list)  # default: a seeded part of --dataset
    valid_share: float = 0.05  # of the audio, held out when there is no --valid_dataset

    max_steps: int | None = None  # optimiser steps
    max_minutes: float | None = None  # time in the loop; given alone, it lifts the preset's --max_steps
    batch_size: int = 8  # per process
    segment_seconds: float = 1.5  # length of a training example
    balance: float = 0.0  # 0 draws all audio equally often, and 1 all speakers (for songs, all datasets)
    optimizer: Literal["muon", "adam", "adamw"] = "muon"
    learning_rate: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.98)
    weight_decay: float = 0.0
    warmup_steps: int = 30
    decay_share: float = 0.5  # the last part of the run, over which the rate falls linearly to zero
    clip_norm: float = 1.0  # largest gradient norm; 0 turns clipping off
    gradient_accumulation_steps: int = 1
    mixed_precision: Literal["no", "bf16", "fp16"] | None = None  # default: bf16 where the hardware has it
    compile: bool = False  # use torch.compile
    seed: int = 0
    num_workers: int | None = None  # loader processes (default: 4 with a GPU, else 0)
    num_threads: int | None = None  # CPU threads per process (default: all cores, shared out)

    log_every: int = 25  # steps
    save_every: int = 500  # steps
    eval_every: int = 1000  # steps
    max_eval_files: int = 24
    keep_checkpoints: int = 2
    resume_from: Path | None = None  # a file in a run's checkpoints/ folder
    init_from: str | None = None  # start from these weights: a run folder, a model folder or a Hub id
    push_to_hub: bool = False  # upload the best model at the end
    hub_model_id: str | None = None  # default: the run folder's name, under your account
    hub_private: bool = False  # create the Hub repository as private
    report: bool = field(default=True, kw_only=True)  # write report.html; --report false skips it

    @property
    def segment_samples(self) -> int:
        return round(self.segment_seconds * self.model.sample_rate)

    def check(self) -> None:
        """Refuses values that cannot work. A script extends it for its own flags."""
        require(self.dataset, "--dataset is required: a folder, a Hub dataset id, or demo")
        require(self.output_dir != Path(), "--output_dir is required: a folder of its own for this run")
        require_positive(self, "max_steps", "max_minutes", "batch_size", "segment_seconds", "learning_rate")
        require_positive(self, "gradient_accumulation_steps", "num_threads", "max_eval_files")
        require_positive(self, "log_every", "save_every", "eval_every", "keep_checkpoints")
        require(self.valid_share < 1 and self.decay_share <= 1, "--valid_share and --decay_share are shares of 1")
        require(max(self.betas) < 1, "--betas must be under 1")
        require(self.segment_seconds >= 0.01, "--segment_seconds must be at least 0.01")
        signed = {item.name for item in fields(self) if item.metadata.get("signed")}
        for name, value in as_flags(self).items():
            for number in value if isinstance(value, list | tuple) else [value]:
                if isinstance(number, int | float):
                    require(math.isfinite(number) and (number >= 0 or name in signed), f"--{name} cannot be {number}")


Args = TypeVar("Args", bound=TrainArgs)


def require_positive(args: object, *names: str) -> None:
    for name in names:
        value = getattr(args, name)
        require(value is None or value > 0, f"--{name} must be above zero, not {value}")


def own_flags(group: Any) -> dict[str, Any]:
    return {item.name: getattr(group, item.name) for item in fields(group) if item.metadata.get("cmd", True)}


def as_flags(args: TrainArgs) -> dict[str, Any]:
    return own_flags(args) | own_flags(args.model)


class Parser(simple_parsing.ArgumentParser):
    """Takes both --snake_case and --kebab-case, and reports a mistake in one line."""

    def __init__(self, description: str | None = None) -> None:
        dashes = simple_parsing.DashVariant.UNDERSCORE_AND_DASH
        super().__init__(description=description, add_option_string_dash_variants=dashes, allow_abbrev=False)

    def error(self, message: str) -> Any:
        raise UserError(f"{message} (--help lists the flags)")


def read_config_file(path: Path, known: set[str] | None = None) -> list[str]:
    """Turns a config file into command-line words, so that its values get the same checks as flags."""
    try:
        values = (json.loads if path.suffix.lower() == ".json" else yaml.safe_load)(path.read_bytes()) or {}
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} is not valid JSON or YAML: {first_line(error)}") from None
    require(isinstance(values, dict), f"{path} must map flag names to values")
    words = []
    for key, value in values.items():
        name = str(key).replace("-", "_")
        require(known is None or name in known, f"{path} has the unknown key {key!r} (--help lists the flags)")
        if value is not None:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def peek_flag(words: list[str], name: str) -> str | None:
    """One flag's value, for the flags that decide the defaults of the others."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", dest="value", nargs="?")
    return parser.parse_known_args(words)[0].value


def parse(
    task: str,
    presets: dict[str, Args],
    description: str | None,
    words: list[str] | None = None,
    import_model: Callable[[str], str] = str,
) -> Args:
    """Reads the flags. Precedence: preset, the --init_from model's config, the config file, the command line.

    `import_model` may turn an --init_from name that only the script knows into a model folder.
    """
    words = sys.argv[1:] if words is None else words
    config_path = peek_flag(words, "config_path")
    all_words = (read_config_file(Path(config_path)) if config_path else []) + words
    name, init_from = peek_flag(all_words, "preset"), peek_flag(all_words, "init_from")
    require(name is None or name in presets, f"--preset must be one of {', '.join(presets)}, not {name!r}")

    init_from = import_model(init_from) if init_from else None
    stored = read_config(init_from, task) if init_from else None
    fitting = [key for key, preset in presets.items() if not stored or preset.network.__name__ == stored["model"]]
    if stored and not (name in fitting if name else fitting):
        remedy = f"use --preset {fitting[0]}" if fitting else "this script does not train"
        raise UserError(f"--init_from {init_from} holds a {stored['model']}, for which {remedy}")
    defaults = replace(presets[name or fitting[0]], preset=name or fitting[0])
    if stored:
        defaults.model = config_from(defaults.network, stored["settings"])
    if peek_flag(all_words, "max_minutes"):
        defaults.max_steps = None
    if config_path:
        read_config_file(Path(config_path), known=set(as_flags(defaults)))

    parser = Parser(description)
    parser.add_arguments(type(defaults), dest="training", default=defaults)
    parser.add_arguments(type(defaults.model), dest="network", default=defaults.model)
    parsed = parser.parse_args(all_words)
    args = replace(defaults, **own_flags(parsed.training), model=replace(defaults.model, **own_flags(parsed.network)))
    args.init_from = init_from
    args.check()
    return args
