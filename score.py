"""Scores a trained model on a test set, beside the baseline of doing nothing.

    python score.py RUN --dataset TEST_SET
    python score.py user/model --dataset user/data --dataset_split test --json scores.json

The test set has the layout of the task's training data. Inference is that of infer.py.
"""

import contextlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from simple_parsing import field as flag

import models
from common import inference, judges, layouts, metrics, singing, singing_scores, units
from common.audio import Sound, fit
from common.bandwidth import LOWEST, find_bandwidth
from common.checkpoint import load_model, trained_on
from common.errors import UserError, plain_errors, progress, require, warn
from common.files import write_text
from common.flags import DataArgs, Parser
from common.metrics import Scores
from common.report import TASKS
from common.sources import Item, find, listing
from models import features

JUDGE_FILES = 40  # of each speaker


@dataclass
class Args(DataArgs):
    """Scoring."""

    checkpoint: str = flag(default="", positional=True, nargs=None)  # a run folder, a model folder or a Hub id
    json: Path | None = None  # also write the means and each file's scores here
    device: str | None = None  # such as cpu, cuda:1 or mps (default: a CUDA GPU if there is one)
    shifts: int = 1  # separation: as in infer.py
    overlap: float = 0.25  # separation: as in infer.py
    museval: bool = False  # separation: add museval's SDR
    input_rate: int = 16000  # extension: the test files are resampled to this rate first
    speakers: list[str] = flag(default_factory=list)  # conversion: convert only among these
    # Conversion: real audio to fit the judges on (default: the first half of each test file).
    judge_dataset: list[str] = flag(default_factory=list)
    # Conversion: a CTC or Whisper model, or none (default: facebook/wav2vec2-base-960h; singing: openai/whisper-base).
    recogniser: str | None = None
    transpose: str = "0"  # singing: as in infer.py
    blend: float | None = None  # singing: as in infer.py
    content_model: str | None = None  # singing: as in infer.py


@dataclass
class Test:
    """A task's items, and a function from one item's sounds to the model's and the baseline's scores."""

    items: list[Item]
    score: Callable[[Item, dict[str, Sound]], tuple[Scores, Scores]]
    overall: Callable[[list[Scores]], Scores] = lambda rows: {}  # scores of the set as a whole
    of_model: Callable[[], Scores] = dict  # and those that have no baseline


def enhance_test(model: Any, args: Args) -> Test:
    items = find(args.dataset, "pairs", args, "test")
    layouts.require_pairs(items)

    def score(_: Item, sounds: dict[str, Sound]) -> tuple[Scores, Scores]:
        cleaned = inference.enhance(model, sounds["noisy"])
        clean, noisy, estimate = (x.to(16000, 1).read()[0] for x in (sounds["clean"], sounds["noisy"], cleaned))
        problem = layouts.misaligned(clean, noisy, 16000)
        require(not problem, str(problem))
        ours, baseline = (metrics.speech_scores(clean, fit(x, len(clean)), 16000) for x in (estimate, noisy))
        return ours, baseline

    return Test(items, score)


def separate_test(model: Any, args: Args) -> Test:
    items, names = find(args.dataset, "songs", args, "test"), model.config.sources
    layouts.require_stems(items, names)
    inference.check_separation(args.shifts, args.overlap)

    def score(_: Item, sounds: dict[str, Sound]) -> tuple[Scores, Scores]:
        rate, channels = sounds[names[0]].rate, max(sound.channels for sound in sounds.values())
        parts = {role: sound.to(rate, channels).read() for role, sound in sounds.items()}
        samples = min(part.shape[1] for part in parts.values())
        stems = np.stack([parts[name][:, :samples] for name in names])
        mixture = parts["mixture"][:, :samples] if "mixture" in parts else stems.sum(0)
        estimate = inference.separate(model, Sound.of(mixture, rate), args.shifts, args.overlap).read()
        ours, baseline = (
            metrics.stem_scores(names, stems, x)
            | (metrics.museval_scores(names, stems, x, rate) if args.museval else {})
            for x in (estimate.reshape(stems.shape), np.broadcast_to(mixture / len(names), stems.shape))
        )
        return ours, baseline

    return Test(items, score, metrics.museval_medians)


def bwe_test(model: Any, args: Args) -> Test:
    rate = model.config.sample_rate
    require(2 * LOWEST <= args.input_rate < rate, f"--input_rate must lie between {2 * LOWEST} and {rate}")

    def score(_: Item, sounds: dict[str, Sound]) -> tuple[Scores, Scores]:
        require(sounds["audio"].rate > args.input_rate, f"its rate is not above --input_rate {args.input_rate}")
        wide, narrow = sounds["audio"].to(rate, 1).read()[0], sounds["audio"].to(args.input_rate, 1)
        ours, baseline = (
            metrics.bandwidth_scores(wide, sound.read()[0], rate, args.input_rate)
            for sound in (inference.extend(model, narrow, find_bandwidth(narrow)), narrow.to(rate, 1))
        )
        return ours, baseline

    return Test(find(args.dataset, "speech", args, "test"), score)


def real_speech(items: list[Item], speakers: list[str], first_halves: bool) -> dict[str, list[np.ndarray]]:
    """What the judges are fitted on."""
    found: dict[str, list[np.ndarray]] = {name: [] for name in speakers}
    for item in items:
        if item.group in found and len(found[item.group]) < JUDGE_FILES:
            with contextlib.suppress(UserError):  # a bad test file is named when it is scored
                audio = item.parts["audio"].open().to(judges.RATE, 1).read()[0]
                found[item.group].append(audio[: (len(audio) + 1) // 2] if first_halves else audio)
    require(all(found.values()), f"the judge has no audio of {listing([name for name in found if not found[name]])}")
    return found


def vqvae_test(model: Any, args: Args) -> Test:
    """Converts each file to the next of the speakers."""
    items, known = find(args.dataset, "speech", args, "test"), model.config.speakers
    speakers = args.speakers or sorted({item.group for item in items} & set(known))
    require(
        speakers and set(speakers) <= set(known), f"--speakers, or the set's folders, must name {listing(known, 200)}"
    )
    items = [item for item in items if item.group in speakers or item.group not in known]
    real = real_speech(find(args.judge_dataset, "speech", args, "train") or items, speakers, not args.judge_dataset)
    voice_judge = judges.VoiceJudge(real)

    def units_of(audio: np.ndarray) -> np.ndarray:
        return units.encode(model, Sound.of(audio, judges.RATE))

    unit_judge = judges.UnitJudge({name: list(map(units_of, clips)) for name, clips in real.items()}, model.codes)
    words = judges.Listening(args.recogniser or "facebook/wav2vec2-base-960h", inference.device_of(model))
    sequences, seconds = [], []

    def score(item: Item, sounds: dict[str, Sound]) -> tuple[Scores, Scores]:
        target = speakers[(speakers.index(item.group) + 1) % len(speakers) if item.group in speakers else 0]
        converted = units.convert(model, sounds["audio"], known.index(target))
        source, result = (sound.to(judges.RATE, 1).read()[0] for sound in (sounds["audio"], converted))
        sequences.append(units.encode(model, sounds["audio"]))
        seconds.append(len(source) / judges.RATE)
        unheard = source if args.judge_dataset else source[len(source) // 2 :]
        ours, baseline = ({"heard_as_target": float(voice_judge(x) == target)} for x in (result, unheard))
        if item.group in speakers:
            ours["judge_accuracy"] = float(voice_judge(unheard) == item.group)
            ours["speaker_from_units"] = float(unit_judge(units_of(unheard)) == item.group)
            baseline["speaker_from_units"] = 1 / len(speakers)
        return ours | words.score(source, result), baseline

    return Test(items, score, of_model=lambda: words.pooled() | units.usage(sequences, model.codes, sum(seconds)))


def svc_test(model: Any, args: Args) -> Test:
    """Converts each file to each of the singers but its own, and rebuilds it if the model knows its singer."""
    items, known = find(args.dataset, "speech", args, "test"), model.config.singers
    singers, semitones = args.speakers or list(known), singing.check_flags(args.transpose, args.blend)
    require(set(singers) <= set(known), f"--speakers must name {listing(known, 200)}")
    items = [item for item in items if item.group in singers or item.group not in known]
    real = real_speech(items, sorted({item.group for item in items}), first_halves=True)
    if args.judge_dataset:
        real |= real_speech(find(args.judge_dataset, "speech", args, "train"), singers, first_halves=False)
    if unjudged := [name for name in singers if name not in real]:
        warn(f"likeness to {listing(unjudged)} is not scored: give their real audio as --judge_dataset")
    judge, ears = judges.VoiceJudge(real), singing.Ears.of(features, model, args.content_model)
    words = judges.Listening(args.recogniser or "openai/whisper-base", inference.device_of(model))

    def voice_scores(audio: np.ndarray, target: str, source: str) -> Scores:
        audio = audio if args.judge_dataset and source in singers else audio[len(audio) // 2 :]  # new to the judge
        if target not in real:
            return {}
        pieces = np.array_split(audio, max(len(audio) // (3 * judges.RATE), 1))
        rivals = {*singers, source} - set(unjudged)
        heard = [max(sorted(rivals), key=partial(judge.likeness, piece)) == target for piece in pieces]
        likeness = {"likeness_target": judge.likeness(audio, target), "likeness_source": judge.likeness(audio, source)}
        return {"heard_as_target": float(np.mean(heard))} | likeness

    def score(item: Item, sounds: dict[str, Sound]) -> tuple[Scores, Scores]:
        vocal, source = singing.Vocal(model, ears, sounds["audio"]), sounds["audio"].to(judges.RATE, 1).read()[0]
        ours, baseline = [], []
        for name in singers:
            own, singer = name == item.group, known.index(name)
            shift = 0 if own else vocal.octaves_to(singer) if semitones is None else semitones
            sung = Sound.of(vocal.convert(singer, shift, args.blend).read(), model.config.sample_rate)
            row = singing_scores.pitch_scores(vocal.tracks, singing.Vocal(model, ears, sung).tracks, shift)
            if own:
                row["mel_distance"] = singing_scores.mel_distance(sounds["audio"], sung)
            else:
                result = sung.to(judges.RATE, 1).read()[0]
                row |= voice_scores(result, name, item.group) | words.score(source, result)
                baseline.append(voice_scores(source, name, item.group))
            ours.append(row)
        return metrics.mean_scores(ours), metrics.mean_scores(baseline)

    return Test(items, score, of_model=words.pooled)


TESTS = {"enhance": enhance_test, "separate": separate_test, "bwe": bwe_test, "vqvae": vqvae_test, "svc": svc_test}


def open_item(item: Item) -> dict[str, Sound]:
    sounds, seconds = {}, {}
    for role, recording in item.parts.items():
        try:
            sounds[role] = recording.open()
            seconds[role] = sounds[role].stats.samples / sounds[role].rate
        except UserError as error:
            raise UserError(f"{recording.label}: {error}") from None
    problem = layouts.unequal(seconds)
    require(not problem, str(problem))
    return sounds


def summarise(rows: list[Scores]) -> dict[str, dict[str, float]]:
    from common.score_summary import ScoreSummary  # `evaluate` is slow to import

    pairs = [pair for row in rows for pair in row.items()]
    names, values = [name for name, _ in pairs], [value for _, value in pairs]
    return ScoreSummary(keep_in_memory=True).compute(metric=names, value=values) if pairs else {}


def print_table(task: str, ours: dict[str, dict[str, float]], baseline: dict[str, dict[str, float]]) -> None:
    def cell(summary: dict[str, float] | None) -> str:
        if not summary or math.isnan(summary["mean"]):
            return "-"
        return f"{summary['mean']:.4g}" + ("" if math.isnan(summary["interval"]) else f" +- {summary['interval']:.2g}")

    width = max(map(len, ours)) + 2
    print(f"Mean +- 95% interval over files. Baseline: {TASKS[task][2]}.")
    print(f"{'metric':<{width}}{'model':<22}{'baseline':<22}{'unscored':<10}variant")
    for name, summary in ours.items():
        print(
            f"{name:<{width}}{cell(summary):<22}{cell(baseline.get(name)):<22}{summary['missing']:<10}{metrics.variant(name)}"
        )


def without_nan(value: Any) -> Any:
    """JSON has no NaN."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def main(args: Args) -> None:
    require(args.dataset, "--dataset is required: a folder, a Hub dataset id, or demo")
    model, task = load_model(args.checkpoint, models.networks(), args.device)
    require(task in TESTS, f"{args.checkpoint} is a model for {task}, which score.py does not know")
    test, heard = TESTS[task](model, args), trained_on(args.checkpoint)

    files: list[dict[str, Any]] = []
    for item in progress(test.items, "Scoring", unit="file", leave=False):
        try:
            sounds = open_item(item)
            ours, baseline = test.score(item, sounds)
            seen = any(sound.stats.digest in heard for sound in sounds.values())
            files.append({"name": item.name, "model": ours, "baseline": baseline, "trained_on": seen})
        except UserError as error:
            warn(f"{item.name} is not scored: {error}")
            files.append({"name": item.name, "error": str(error)})
    scored = [file for file in files if "error" not in file]
    require(scored, "no file could be scored")
    if leaked := [file["name"] for file in scored if file["trained_on"]]:
        warn(f"the model was trained on {len(leaked)} of these files, so the scores flatter it: {listing(leaked)}")

    rows = {side: [file[side] for file in scored] for side in ("model", "baseline")}
    summaries = {side: summarise([*found, test.overall(found)]) for side, found in rows.items()}
    summaries["model"] |= summarise([test.of_model()])
    synthetic = " The demo audio is synthetic." if "demo" in args.dataset else ""
    print(f"{len(scored)} files scored, {len(files) - len(scored)} could not be.{synthetic}")
    print_table(task, summaries["model"], summaries["baseline"])
    if args.json:
        means = {side: {name: row["mean"] for name, row in table.items()} for side, table in summaries.items()}
        write_text(args.json, json.dumps(without_nan(means | {"files": files}), indent=2) + "\n")


def parse_args(words: list[str] | None = None) -> Args:
    parser = Parser(__doc__)
    parser.add_arguments(Args, dest="args")
    return parser.parse_args(words).args


if __name__ == "__main__":
    with plain_errors():
        main(parse_args())
