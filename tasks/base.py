"""What all tasks have in common: the base of their model contracts, their flags, and `Task` itself."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, get_type_hints

import torch
from torch import nn

from common import checkpoint
from common.audio import Sound
from common.data import Item, match_name
from common.errors import UserError, require
from common.flags import DataArgs, TrainArgs
from common.metrics import Scores
from tasks.job import Job
from tasks.scoring.systems import Scorer


class Config(Protocol):
    """A dataclass of a network's settings. Its fields become flags, and are stored in config.json."""

    @property
    def sample_rate(self) -> int: ...


class AudioModel(Protocol):
    """An nn.Module that is built as `Class(config)`, with `config` annotated as its dataclass.

    Each task's inference.py extends this contract. A network meets one by having its members, and inherits nothing.
    """

    @property
    def config(self) -> Config: ...

    @property
    def chunk_seconds(self) -> float:
        """The length of the pieces into which inference cuts a long recording."""

    # These come with nn.Module.

    def parameters(self) -> Iterator[nn.Parameter]: ...

    def train(self, mode: bool = True) -> nn.Module: ...

    def eval(self) -> nn.Module: ...


def _missing_members(instance: object, protocol: type) -> list[str]:
    """The public members of a Protocol and its bases that `instance` lacks."""
    bases = [base for base in protocol.__mro__ if Protocol in base.__bases__]
    members = {name for base in bases for name in vars(base) if not name.startswith("_")}
    return sorted(name for name in members if not hasattr(instance, name))


def check_contract(args: TrainArgs, protocol: type) -> None:
    """Builds a trial network and refuses it if it lacks a member of `protocol`, before any long work starts."""
    name = args.network.__name__
    config_class = get_type_hints(args.network.__init__).get("config")
    require(
        dataclasses.is_dataclass(config_class),
        f"{name}.__init__ must take `config`, annotated with its dataclass, or its checkpoints could not be loaded",
    )
    with torch.random.fork_rng(devices=[]):  # the trial must not change the real network's initial weights
        network = checkpoint.build(args.network, args.model)

    missing = _missing_members(network, protocol)
    config_protocol = get_type_hints(protocol.config.fget)["return"]  # type: ignore[attr-defined]
    if Protocol in config_protocol.__bases__:
        missing += [f"config.{member}" for member in _missing_members(args.model, config_protocol)]
    # Only --init_from asks a network which of its tensors hold a slice for each source or speaker.
    if not args.init_from:
        missing = [member for member in missing if not member.endswith("_axes")]
    if missing:
        contract = f"{protocol.__module__}.{protocol.__name__}"
        raise UserError(f"{name} lacks {', '.join(missing)}, which this task needs: see the contract {contract}")


def speaker_index(speakers: Sequence[str], name: str | None) -> int:
    """The index of the --speaker `name`. A model with one speaker needs no name."""
    if name is None and len(speakers) == 1:
        return 0
    name = name and match_name(name, speakers)
    if name not in speakers:
        given = f", not {name!r}" if name else ""
        raise UserError(f"--speaker must be one of {', '.join(speakers)}{given}")
    return speakers.index(name)


@dataclass
class InferOptions:
    """The flags of infer.py that tasks read. `fivefold.load` takes them as keywords."""

    two_stems: str | None = None  # separation: write only this stem, and the sum of the others
    shifts: int = 1  # separation: average this many passes, each with a different small delay
    overlap: float = 0.25  # separation: fraction by which consecutive chunks overlap
    batch_size: int = 4  # separation: number of chunks that are processed at once
    input_rate: int | None = None  # extension: treat the input as if recorded at this sample rate (default: detected)
    speaker: str | None = None  # units and singing: name of the voice to convert to
    units: bool = False  # units: write unit ids as text instead of audio; give such a file as an input to decode it
    # singing: pitch shift in semitones; or whole octaves into the singer's range, which auto chooses for each input
    # and auto_all once for all inputs
    transpose: str = "0"
    # singing: weight of kNN-VC matching, from 0 to 1; higher sounds more like the singer and is less intelligible
    # (default: the model's own setting)
    blend: float | None = None
    auto_f0: bool = False  # singing, paper preset: let the model predict F0; meant for speech, as it detunes a song
    noise_scale: float | None = None  # singing, paper preset: sampling temperature of the prior (default: 0.4)
    content_model: str | None = None  # singing: Hub id or folder of the model's content encoder, if it has moved
    quiet: bool = False  # do not print the detected bandwidth or the chosen transposition
    # enhancement: share of the denoised signal in the result, from 0 to 1; 0.9 lowers noise by at most 20 dB
    strength: float = field(default=1.0, kw_only=True)
    # bring each result to this integrated loudness in LUFS, such as -16 (default: the level is left as it is)
    loudness: float | None = field(default=None, kw_only=True)
    # separation: compute in bfloat16 where the hardware has it, which is faster and slightly less exact
    bf16: bool = field(default=False, kw_only=True)
    # units, paper preset: 10 ms frames in each fold that is sampled in parallel; 0 samples in one pass, slowly but
    # without jumps in pitch (default: the model's own setting)
    fold_frames: int | None = field(default=None, kw_only=True)
    # singing: silence the vocal wherever it is this many dB below the singing, so that bleed in the rests is not sung;
    # 0 turns the gate off (default: 30 with --separator, and otherwise off)
    gate: float | None = field(default=None, kw_only=True)
    # singing: checkpoint of a music separator, with which each input is a song whose vocal is replaced
    separator: str | None = field(default=None, kw_only=True)
    # singing, with --separator: write a folder with the cover, both vocals and the accompaniment
    keep_parts: bool = field(default=False, kw_only=True)
    # Python file that defines a checkpoint's network, if that is your own; the file is imported, so it runs code
    network_file: Path | None = field(default=None, kw_only=True)


@dataclass
class ScoreOptions(DataArgs):
    """The flags of score.py that tasks read."""

    device: str | None = None  # device to run on, such as cpu, cuda:1 or mps (default: a CUDA GPU if there is one)
    shifts: int = 1  # separation: average this many passes, each with a different small delay
    overlap: float = 0.25  # separation: fraction by which consecutive chunks overlap
    museval: bool = False  # separation: also report museval's SDR
    input_rate: int = 16000  # extension: sample rate to which the test files are reduced before they are extended
    speakers: list[str] = field(default_factory=list)  # conversion: convert only among these speakers
    # conversion: real audio of the target speakers, for the speaker classifier and speaker similarity
    # (default: the first half of each test file)
    judge_dataset: list[str] = field(default_factory=list)
    # conversion: a CTC or Whisper ASR model, or none
    # (default: facebook/wav2vec2-base-960h for speech, openai/whisper-base for singing)
    recogniser: str | None = None
    transpose: str = "0"  # singing: pitch shift in semitones, or auto for whole octaves into the singer's range
    blend: float | None = None  # singing: weight of kNN-VC matching, from 0 to 1 (default: the model's own setting)
    content_model: str | None = None  # singing: Hub id or folder of the model's content encoder, if it has moved
    # speech quality estimates to add, which need no reference: dnsmos, mos or both (needs requirements-metrics.txt)
    metrics: list[str] = field(default_factory=list, kw_only=True)
    # conversion: convert every file to this one voice, as infer.py does
    speaker: str | None = field(default=None, kw_only=True)
    # units: score the units by their ABX error on this ZeroSpeech item file, in place of voice conversion
    abx: str | None = field(default=None, kw_only=True)
    # units, paper preset: 10 ms frames in each fold that is sampled in parallel; 0 samples in one pass
    # (default: the model's own setting)
    fold_frames: int | None = field(default=None, kw_only=True)


@dataclass
class Test:
    """A task's test set, and how each system and each baseline is scored on it."""

    items: list[Item]
    systems: list[Scorer]  # in the order of the command line
    baselines: dict[str, Scorer]  # by column name; the first is the JSON's `baseline`
    # Checks an item's sounds, and derives from them the inputs and references that all scorers are given.
    prepare: Callable[[dict[str, Sound]], dict[str, Sound]] = lambda sounds: sounds
    overall: Callable[[list[Scores]], Scores] = lambda rows: {}  # statistics of one column other than its means


@dataclass
class Task:
    """All that infer.py and score.py know of a task."""

    make_job: Callable[[Any, InferOptions], Job]  # takes a network that meets the task's contract
    make_test: Callable[[Sequence[Any], ScoreOptions], Test]  # takes such networks and `OutputFolder`s, in any mix
    infer_flags: tuple[str, ...] = ()  # the fields of InferOptions that apply to this task
    score_flags: tuple[str, ...] = ()  # which of --metrics, --speaker and --abx apply to this task
