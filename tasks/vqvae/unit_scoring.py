"""Scores of the speech units themselves: their statistics, and score.py's --abx test."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
import torch
import torchaudio

from common.audio import pad_or_trim
from common.data import EXTENSIONS, SLACK_SECONDS, Item, find
from common.errors import UserError, listing, require
from common.metrics import Scores
from models.fsq import FsqAutoencoder
from models.vqvae import VQVAE
from tasks.scoring.conversion import ConversionOptions, read_for_scoring
from tasks.scoring.systems import OutputFolder, Scorer, Sounds, Test
from tasks.scoring.voice import SCORING_RATE
from tasks.vqvae.abx import Triphone, abx_error, frames_of, has_triplet, read_item_file
from tasks.vqvae.inference import UnitModel, encode

_MFCC_HOP = 320  # 50 frames a second, as the units have


def unit_statistics(sequences: Sequence[np.ndarray], codes: int, seconds: float) -> Scores:
    """The bitrate, perplexity and codebook usage of unit sequences that last `seconds` in all."""
    counts = np.bincount(np.concatenate(sequences))
    probabilities = counts[counts > 0] / counts.sum()
    entropy_bits = float(-(probabilities * np.log2(probabilities)).sum())
    return {
        "bitrate": float(counts.sum()) * entropy_bits / seconds,
        "perplexity": 2**entropy_bits,
        "code_usage": len(probabilities) / codes,
    }


@dataclass
class _Features:
    """What a system makes of one file."""

    frames: np.ndarray  # vectors (frames, width), or unit ids (frames,) that stand for one-hot vectors
    frame_seconds: float
    units: np.ndarray | None = None  # a network's unit ids


def _seconds(sounds: Sounds) -> float:
    return sounds["audio"].stats.samples / sounds["audio"].rate


def _code_vectors(model: UnitModel, units: np.ndarray) -> np.ndarray:
    """The vectors that the decoder is given for these units. Any other kind of network is scored by its ids."""
    if isinstance(model, VQVAE):
        return model.codebook.vectors.detach().cpu().numpy()[units]
    if isinstance(model, FsqAutoencoder):
        levels = model.levels.cpu().numpy()
        digits = units[:, None] // model.place_values().cpu().numpy() % levels
        return (digits + 0.5) / levels - 0.5
    return units


def _encode(model: UnitModel, item: Item, sounds: Sounds) -> _Features:
    units = encode(model, sounds["audio"])
    require(len(units), "it is shorter than one sample at the model's rate")
    return _Features(_code_vectors(model, units), model.unit_samples / model.config.sample_rate, units)


def _read_features(folder: OutputFolder, item: Item, sounds: Sounds) -> _Features:
    """A text file with one line of unit ids, as infer.py --units writes, or with one vector a line."""
    path = folder.find(item, extensions=[".txt"])
    try:
        lines = [line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        frames = np.array(lines, np.float64)
    except ValueError:
        raise UserError(f"{path} must hold one line of unit ids, or equally many numbers on each line") from None
    require(frames.size and np.isfinite(frames).all(), f"{path} is empty, or holds NaN or infinite values")
    if 1 in frames.shape:
        are_ids = (frames == frames.round()).all() and frames.min() >= 0
        frames = frames.ravel() if are_ids else frames.reshape(-1, 1)
    return _Features(frames, _seconds(sounds) / len(frames))


def _mfcc(item: Item, sounds: Sounds) -> _Features:
    """The baseline: 13 MFCCs, less their mean over the file."""
    audio = read_for_scoring(sounds["audio"])
    # Cutting half a hop centres frame n on n + 0.5 hops, where unit n is centred.
    audio = pad_or_trim(audio[_MFCC_HOP // 2 :], max(len(audio), 512))
    settings = {"n_fft": 512, "hop_length": _MFCC_HOP, "n_mels": 40}
    mfcc = torchaudio.transforms.MFCC(SCORING_RATE, 13, melkwargs=settings)(torch.from_numpy(audio)).numpy().T
    return _Features(mfcc - mfcc.mean(0), _MFCC_HOP / SCORING_RATE)


class _AbxTally:
    """Collects one system's triphones file by file. Its scores exist only for the whole set."""

    def __init__(self, triphones: dict[str, list[Triphone]], codes: int = 0) -> None:
        self.triphones = triphones  # by item name
        self.codes = codes
        self.tokens: list[tuple[Triphone, np.ndarray]] = []
        self.sequences: list[np.ndarray] = []
        self.seconds = 0.0
        self.frame_grids: dict[str, tuple[float, int]] = {}  # by item name: a frame's seconds, and how many there are

    def add(self, item: Item, sounds: Sounds, features: _Features) -> Scores:
        for triphone in self.triphones[item.name]:
            self.tokens.append((triphone, frames_of(triphone, features.frames, features.frame_seconds)))
        self.frame_grids[item.name] = (features.frame_seconds, len(features.frames))
        if features.units is not None:
            self.sequences.append(features.units)
            self.seconds += _seconds(sounds)
        return {}

    def pooled(self) -> Scores:
        shapes = {frames.shape[1:] for _, frames in self.tokens}
        require(len(shapes) == 1, "a folder's feature files must all have the same number of values a frame")
        usual = np.median([seconds for seconds, _ in self.frame_grids.values()])
        for name, (seconds, count) in self.frame_grids.items():
            is_usual = abs(seconds / usual - 1) <= 0.15 + 3 / count  # an encoder may lose a few frames at the ends
            require(is_usual, f"the features of {name} have another frame rate than the rest: are they cut short?")
        scores = {"abx": abx_error(self.tokens)}
        if self.sequences:
            scores |= unit_statistics(self.sequences, self.codes, self.seconds)
        return scores


def _match_files(triphones: Sequence[Triphone], items: Sequence[Item]) -> dict[str, list[Triphone]]:
    """The triphones by item name. An item file names a file by its base name or its path, without the extension."""
    candidates = defaultdict(list)
    for item in items:
        path = PurePosixPath(item.name)
        if path.suffix.lower() in EXTENSIONS:
            path = path.with_suffix("")
        for key in {item.name, str(path), path.name}:
            candidates[key].append(item.name)

    files = sorted({triphone.file for triphone in triphones})
    missing = [file for file in files if not candidates[file]]
    require(not missing, f"--abx names files that --dataset lacks: {listing(missing)}")
    ambiguous = [file for file in files if len(candidates[file]) > 1]
    require(not ambiguous, f"--dataset has several files called {listing(ambiguous)}: give their paths in --abx")
    by_item = defaultdict(list)
    for triphone in triphones:
        by_item[candidates[triphone.file][0]].append(triphone)
    return dict(by_item)


def abx_test(systems: Sequence[UnitModel | OutputFolder], item_file: Path, args: ConversionOptions) -> Test:
    """Encodes the files that the item file names, and converts nothing."""
    require(not args.metrics and not args.speaker, "--abx makes no audio, so it takes no --metrics or --speaker")
    all_triphones = read_item_file(item_file)
    needed = "two phones in one context by one speaker, and one of them by another speaker"
    require(has_triplet(all_triphones), f"{item_file} has no ABX triplet, which needs {needed}")
    items = find(args.dataset, "speech", args, "test")
    triphones = _match_files(all_triphones, items)

    def make_scorer(extract: Callable[[Item, Sounds], _Features], codes: int = 0) -> Scorer:
        def output(item: Item, sounds: Sounds) -> _Features:
            end = max(triphone.offset for triphone in triphones[item.name])
            is_within_file = end <= _seconds(sounds) + SLACK_SECONDS
            require(is_within_file, f"{item_file} has an offset of {end} s, past the file's end")
            return extract(item, sounds)

        tally = _AbxTally(triphones, codes)
        return Scorer(output, tally.add, tally.pooled)

    scorers = []
    for system in systems:
        if isinstance(system, OutputFolder):
            scorers.append(make_scorer(partial(_read_features, system)))
        else:
            scorers.append(make_scorer(partial(_encode, system), system.codes))
    return Test([item for item in items if item.name in triphones], scorers, {"MFCC": make_scorer(_mfcc)})
