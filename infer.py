"""Runs a trained model on audio. The checkpoint alone decides the task.

    python infer.py pretrained/enhance recording.m4a --output_dir out
    python infer.py user/model a_folder --output_dir out --format flac
    python infer.py RUN song.mp3 --output_dir out --two_stems vocals
    python infer.py RUN speech.wav --output_dir out --speaker NAME
    python infer.py RUN vocal.wav --output_dir out --speaker NAME --transpose auto

CHECKPOINT is a run folder, a model folder, a Hub id, or a starter model: pretrained/enhance or pretrained/bwe.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from simple_parsing import field
from tqdm import tqdm

import models
from common import inference, singing, units
from common.audio import FORMATS, Blocks, Sound, open_sound, write
from common.bandwidth import LOWEST, find_bandwidth
from common.checkpoint import load_model
from common.errors import UserError, plain_errors, progress, require, warn
from common.flags import Parser
from common.sources import audio_files
from models import features


@dataclass
class Args:
    """Inference."""

    checkpoint: str = field(positional=True)  # a run folder, a model folder or a Hub id
    inputs: list[Path] = field(positional=True, nargs="+")  # audio files or folders
    output_dir: Path = field(required=True)
    format: Literal["wav", "wav16", "wav24", "flac", "mp3", "ogg"] = "wav"  # wav is 32-bit float, which never clips
    device: str | None = None  # such as cpu, cuda:1 or mps (default: a CUDA GPU if there is one)
    two_stems: str | None = None  # separation: write only this stem and the sum of the others
    shifts: int = 1  # separation: passes to average, each delayed a little
    overlap: float = 0.25  # separation: share of a chunk that the next one repeats
    batch_size: int = 4  # separation: chunks processed at once
    input_rate: int | None = None  # extension: treat the input as if recorded at this rate (default: detected)
    speaker: str | None = None  # units and singing: the voice to convert to
    units: bool = False  # units: write unit ids as text; give such a file as an input to decode it
    transpose: str = "0"  # singing: semitones, or auto for whole octaves into the singer's range
    blend: float | None = None  # singing: from 0 to 1, towards the singer's own content (default: the model's)
    auto_f0: bool = False  # singing, paper: let the model choose the pitch; for speech, since it detunes a song
    noise_scale: float | None = None  # singing, paper: deviation of the prior's sample (default: 0.4)
    content_model: str | None = None  # singing: where the encoder that the model was trained with is now
    quiet: bool = False  # do not report the bandwidth or the transposition that was found


def plan(args: Args, reads_units: bool) -> dict[Path, Path]:
    """For each input, its output's path without an extension. No two are alike, whatever their case."""
    names: dict[Path, Path] = {}
    out = args.output_dir.resolve()
    for given in args.inputs:
        require(given.exists(), f"{given} does not exist")
        files = audio_files(given) if given.is_dir() else [given]
        if reads_units and not files:  # beside audio, text files are transcripts
            files = audio_files(given, {".txt"})
        if given.resolve() in out.parents:  # earlier results inside an input folder are not inputs
            files = [file for file in files if out not in file.resolve().parents]
        require(files, f"{given} holds no audio files")
        for file in files:
            names.setdefault(file, (file.relative_to(given) if given.is_dir() else Path(file.name)).with_suffix(""))
    wanted, taken, bases = {str(name).casefold() for name in names.values()}, set(), {}
    for file, name in names.items():
        free, copy = str(name), 1
        while free.casefold() in taken or (copy > 1 and free.casefold() in wanted):
            copy += 1
            free = f"{name}_{copy}"
        if copy > 1:
            warn(f"another input is also called {name}, so {file} is written as {free}")
        taken.add(free.casefold())
        bases[file] = args.output_dir / free
    return bases


def with_bar(sound: Sound, seconds: float, name: str) -> Sound:
    """Shows the time left for a file that takes a while."""

    def blocks() -> Blocks:
        with progress(
            desc=name, total=round(seconds * sound.rate), unit="sample", unit_scale=True, delay=2, leave=False
        ) as bar:
            for block in sound.blocks():
                bar.update(block.shape[1])
                yield block

    return Sound(sound.rate, sound.channels, blocks)


@dataclass
class Job:
    """What a task does to each input."""

    process: Callable[[Sound], Sound]
    stems: Sequence[str] = ()  # with these, the result is a folder
    to_units: Callable[[Sound], np.ndarray] | None = None  # takes the place of `process`
    from_units: Callable[[Path], Sound] | None = None  # for text inputs

    def paths(self, base: Path, kind: str) -> list[Path]:
        extension = "txt" if self.to_units else FORMATS[kind][0]
        return [base / f"{stem}.{extension}" for stem in self.stems] or [Path(f"{base}.{extension}")]

    def run(self, file: Path, paths: list[Path], kind: str) -> None:
        if self.to_units:
            return units.write_units(paths[0], self.to_units(open_sound(file)))
        is_text = file.suffix.lower() == ".txt"
        sound = self.from_units(file) if is_text and self.from_units else open_sound(file)
        result = sound if is_text and self.from_units else self.process(sound)
        seconds = sound.stats.samples / sound.rate
        gain = write(paths, with_bar(result, seconds, file.name), kind, seconds)
        if gain < 1:
            warn(f"{file}: the result was scaled by {gain:.2f} to fit --format {kind}; wav needs no scaling")


def enhance_job(model: Any, args: Args) -> Job:
    return Job(partial(inference.enhance, model))


def separate_job(model: Any, args: Args) -> Job:
    sources, chosen = model.config.sources, args.two_stems
    require(all(Path(name).name == name for name in sources), f"the model's sources are not file names: {sources}")
    inference.check_separation(args.shifts, args.overlap, args.batch_size)
    split = partial(inference.separate, model, shifts=args.shifts, overlap=args.overlap, batch_size=args.batch_size)
    if chosen is None:
        return Job(split, sources)
    require(chosen in sources, f"--two_stems must be one of {', '.join(sources)}, not {chosen!r}")
    return Job(
        lambda sound: inference.two_stems(split(sound), len(sources), sources.index(chosen)), [chosen, f"no_{chosen}"]
    )


def bwe_job(model: Any, args: Args) -> Job:
    require(args.input_rate is None or args.input_rate >= 2 * LOWEST, f"--input_rate must be at least {2 * LOWEST}")

    def process(sound: Sound) -> Sound:
        bandwidth = min(args.input_rate, sound.rate) / 2 if args.input_rate else find_bandwidth(sound)
        require(bandwidth >= LOWEST, f"its rate is under the {2 * LOWEST} Hz that extension needs")
        full, trained = inference.is_full_band(model, bandwidth), model.config.input_rate
        if not args.quiet:
            tqdm.write(f"Bandwidth {bandwidth / 1000:.1f} kHz: {'full band, left as it is' if full else 'extending'}.")
        if trained and not full and abs(2 * bandwidth / trained - 1) > 0.1:
            warn(f"this model was trained only for a bandwidth of {trained / 2000:.1f} kHz")
        return inference.extend(model, sound, bandwidth)

    return Job(process)


def vqvae_job(model: Any, args: Args) -> Job:
    require(not (args.units and args.speaker), "--units writes no audio, so it takes no --speaker")
    speaker = 0 if args.units else units.speaker_index(model.config.speakers, args.speaker)
    return Job(
        partial(units.convert, model, speaker=speaker),
        to_units=partial(units.encode, model) if args.units else None,
        from_units=None
        if args.units
        else lambda file: units.decode(model, units.read_units(file, model.codes), speaker),
    )


@lru_cache(maxsize=1)
def ears_of(model: Any, content_model: str | None) -> singing.Ears:
    """Kept, for programs that make a job for each singer or key."""
    return singing.Ears.of(features, model, content_model)


def svc_job(model: Any, args: Args) -> Job:
    config, semitones = model.config, singing.check_flags(args.transpose, args.blend)
    singer = units.speaker_index(config.singers, args.speaker)
    options = {} if args.noise_scale is None else {"noise_scale": args.noise_scale}
    require(hasattr(model, "own_f0") or not (args.auto_f0 or options), "--auto_f0 and --noise_scale need a paper model")
    require(0 <= (args.noise_scale or 0) <= 2, "--noise_scale must be between 0 and 2")
    require(not (args.auto_f0 and semitones is None), "--auto_f0 already moves into the singer's range: drop auto")
    ears = ears_of(model, args.content_model)

    def process(sound: Sound) -> Sound:
        vocal = singing.Vocal(model, ears, sound)
        shift = vocal.octaves_to(singer) if semitones is None else semitones
        if semitones is None and not args.quiet:
            found, usual = singing.median_f0(vocal.tracks), model.voices.median_f0[singer]
            tqdm.write(f"Median pitch {found:.0f} Hz, and {usual:.0f} Hz in the singer: transposing by {shift:+}.")
        return vocal.convert(singer, shift, args.blend, args.auto_f0, False, **options)

    return Job(process)


JOBS = {"enhance": enhance_job, "separate": separate_job, "bwe": bwe_job, "vqvae": vqvae_job, "svc": svc_job}
TASK_FLAGS = {
    "separate": ["two_stems", "shifts", "overlap", "batch_size"],
    "bwe": ["input_rate"],
    "vqvae": ["speaker", "units"],
    "svc": ["speaker", "transpose", "blend", "auto_f0", "noise_scale", "content_model"],
}


def make_job(model: Any, task: str, args: Args) -> Job:
    require(task in JOBS, f"{args.checkpoint} is a model for {task}, which infer.py does not know")
    for name in (name for names in TASK_FLAGS.values() for name in names if name not in TASK_FLAGS.get(task, ())):
        require(getattr(args, name) == getattr(Args, name), f"--{name} does not apply to a model for {task}")
    return JOBS[task](model, args)


def main(args: Args) -> None:
    model, task = load_model(args.checkpoint, models.networks(), args.device)
    job = make_job(model, task, args)
    outputs = {file: job.paths(base, args.format) for file, base in plan(args, bool(job.from_units)).items()}
    inputs = {file.resolve() for file in outputs}
    for path in (path for paths in outputs.values() for path in paths):
        require(path.resolve() not in inputs, f"{path} is an input and would be replaced: choose another --output_dir")

    failed = 0
    for file, paths in progress(outputs.items(), unit="file", disable=len(outputs) == 1):
        try:
            job.run(file, paths, args.format)
        except UserError as error:
            tqdm.write(f"error: {file}: {error}", file=sys.stderr)
            failed += 1
    print(f"Wrote the results of {len(outputs) - failed} of {len(outputs)} files to {args.output_dir}.")
    if failed:
        raise SystemExit(1)


def parse_args(words: list[str] | None = None) -> Args:
    parser = Parser(__doc__)
    parser.add_arguments(Args, dest="args")
    return parser.parse_args(words).args


if __name__ == "__main__":
    with plain_errors():
        main(parse_args())
