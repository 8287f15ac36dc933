"""The flags that all training scripts take, and their checks."""

import argparse
import os
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from simple_parsing import field as flag

from .errors import require, warn_in_main_process

TRACKERS = ("wandb", "trackio", "mlflow")
MAX_BATCH_SECONDS = 10_000  # the most audio that one process's batch may hold
# The largest value of each flag whose name ends like this. More is a slip, such as samples given for seconds.
_MAXIMA = {
    "segment_seconds": 600,
    "_seconds": 3600,
    "batch_size": 16_384,
    "accumulation_steps": 10_000,
    "num_workers": 256,
    "num_threads": 1024,
    "timeout_minutes": 1_000_000,
    "shifts": 100,
    "": 2**63,
}


def without_flag() -> Any:
    """A dataclass field that each preset sets, and the command line cannot."""
    return flag(default=None, cmd=False)


@dataclass
class DataArgs:
    """Where the audio comes from."""

    # the audio: one or more folders, Hub dataset ids or tables, or demo for synthetic audio;
    # SOURCE:CONFIG:SPLIT gives one of them a configuration and a split of its own, and a Hub id may end in @REVISION
    dataset: list[str] = field(default_factory=list)
    dataset_config: str | None = None  # name of the Hub dataset's configuration
    # split to take, or several joined by +, each with an optional [START:STOP] in rows or per cent
    # (default: train for training, test for scoring)
    dataset_split: str | None = None
    # which column of a Hub dataset plays which role, such as clean=target noisy=input speaker=speaker_id
    columns: list[str] = field(default_factory=list)
    # regular expression whose groups take the speaker from a file's path; files that it does not match are left out
    speaker_pattern: str | None = None


@dataclass(kw_only=True)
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
    # read --dataset from its parquet or WebDataset shards as training goes, and cache none (enhancement and extension)
    streaming: bool = False
    shuffle_buffer: int = 1000  # with --streaming, how many examples each loader shuffles in memory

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
    # no, bf16 or fp16 for the forward pass (default: Accelerate's setting, or else see --auto_bf16)
    mixed_precision: Literal["no", "bf16", "fp16"] | None = None
    auto_bf16: bool = True  # if no precision is chosen, use bf16 where the hardware has it; false uses fp32
    compile: bool = False  # compile the model with torch.compile, which makes the first steps slow
    seed: int = 0  # random seed for the initial weights, the order of the data and its augmentation
    num_workers: int | None = None  # data loader processes (default: 4 with a GPU, else 1 for a stream and 0 otherwise)
    num_threads: int | None = None  # CPU threads for each process (default: all cores, shared among the processes)

    log_every: int = 25  # log the training losses every N optimiser steps
    save_every: int = 500  # save a checkpoint every N optimiser steps, and after each validation
    eval_every: int = 1000  # validate every N optimiser steps, and at the end
    max_eval_files: int = 24  # validate on at most this many files
    keep_checkpoints: int = 2  # number of the latest checkpoints to keep for resuming
    resume_from: Path | None = None  # go back to this file in a run's checkpoints/ folder
    init_from: str | None = None  # fine-tune these weights: a run or model folder, a Hub id, or released weights
    push_to_hub: bool = False  # upload each new best model to the Hugging Face Hub
    hub_model_id: str | None = None  # Hub repository to upload to (default: the run folder's name, in your account)
    # false makes a new Hub repository public, and true refuses one that is public
    # (default: a new one is private, and one that exists stays as it is)
    hub_private: bool | None = flag(default=None, nargs="?", const=True)

    report: bool = True  # write report.html; --report false skips it
    # audio files of your own whose first 8 s are run through the model at each validation, for the report
    preview: list[Path] = field(default_factory=list)
    # number of validations from across the run whose model and audio are kept in snapshots/
    keep_snapshots: int = 4
    # print the speakers or sources that are found in the data, and stop before decoding anything
    dry_run: bool = False
    # also keep the model in snapshots/ every N optimiser steps, whatever --keep_snapshots says
    snapshot_every: int | None = None
    # what --push_to_hub uploads: best, the best model, or checkpoint, which adds what another machine needs to resume
    hub_strategy: Literal["best", "checkpoint"] = "best"
    hub_every_minutes: float = 15.0  # least time between two uploads during training
    # upload even over another model, a README that someone wrote or edited, or a base model that is not beaten
    hub_overwrite: bool = False
    # experiment trackers to log to besides TensorBoard: any of wandb, trackio and mlflow
    report_to: list[str] = field(default_factory=list)
    tracker_project: str = "fivefold"  # project or experiment name for --report_to
    # minutes for which processes wait for one that is still caching or validating
    ddp_timeout_minutes: float = 120.0
    resumes: bool = flag(default=False, cmd=False)  # whether `parse` found the run
    # the commit that the run reads of each Hub dataset, keyed by ID or ID@REVISION
    commits: dict[str, str] = flag(default_factory=dict, cmd=False)

    @property
    def segment_samples(self) -> int:
        return round(self.segment_seconds * self.model.sample_rate)

    def validation_flags(self) -> list[str]:
        """The flags that change a validation score even where they leave the baseline's scores as they were.

        Scores from before and after a change to one of them are never compared. A script extends the list.
        """
        return ["valid_seconds"] if hasattr(self, "valid_seconds") else []

    def check(self) -> None:
        """Refuses values that cannot work. A script extends it for its own flags."""
        require(self.dataset, "--dataset is required: a folder, a Hub dataset id, or demo")
        require(self.output_dir != Path(), "--output_dir is required: a folder of its own for this run")
        is_unicode = not re.search("[\ud800-\udfff]", str(self.output_dir))  # which is how Python keeps other bytes
        require(is_unicode, "--output_dir must have a name in UTF-8, which TensorBoard needs")
        require_positive(self, "max_steps", "max_minutes", "batch_size", "segment_seconds", "learning_rate")
        require_positive(self, "gradient_accumulation_steps", "num_threads", "max_eval_files")
        require_positive(self, "log_every", "save_every", "eval_every", "keep_checkpoints")
        require_positive(self, "snapshot_every", "ddp_timeout_minutes", "shuffle_buffer")
        require(not (self.streaming and self.speaker_pattern), "--speaker_pattern does not apply to --streaming")
        require(self.valid_share < 1, "--valid_share must be under 1")
        require(self.decay_share <= 1, "--decay_share must be at most 1")
        require(max(self.betas) < 1, "--betas must be under 1")
        require(self.segment_seconds >= 0.01, "--segment_seconds must be at least 0.01")
        require(self.seed < 2**32, f"--seed must be under {2**32}")
        for name in self.report_to:
            require(name in (*TRACKERS, "tensorboard"), f"--report_to takes {', '.join(TRACKERS)}, not {name!r}")

        # Every number must be under its maximum, and not negative unless its field's metadata has "signed".
        signed = {item.name for item in fields(self) if item.metadata.get("signed")}
        for name, value in as_flags(self).items():
            values = value if isinstance(value, list | tuple) else [value]
            most = next(most for ending, most in _MAXIMA.items() if name.endswith(ending))
            for number in values:
                if isinstance(number, int | float):
                    require(number >= 0 or name in signed, f"--{name} cannot be {number}")
                    require(abs(number) <= most, f"--{name} cannot be {number}: the most is {most:,}")
        require(
            self.batch_size * self.segment_seconds <= MAX_BATCH_SECONDS,
            f"--batch_size times --segment_seconds must be at most {MAX_BATCH_SECONDS:,} s of audio: lower one of them",
        )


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


def format_flag(name: str, value: Any) -> str:
    """A flag as it would be typed, such as "--snr -5 0"."""
    values = value if isinstance(value, list | tuple) else [value]
    return " ".join([f"--{name}", *map(str, values)])


def expand_home(word: str) -> str:
    """Expands a leading ~ in a value or in --flag=value. A shell does neither in a config file, nor after the =."""
    flag_name, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    return flag_name + equals + os.path.expanduser(value)


def peek_flag(words: list[str], name: str, bare: str | None = None) -> str | None:
    """One flag's value, for the flags that decide the defaults of the others. `bare` stands for a missing value."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", dest="value", nargs="?", const=bare)
    return parser.parse_known_args([expand_home(word) for word in words])[0].value
