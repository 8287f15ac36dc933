"""score.py's --abx test: the ABX error across speakers, as ZeroSpeech defines it.

A and B are triphones by one speaker that differ in their middle phone. X is A's triphone by another speaker. It is an
error when X lies nearer to B than to A.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
import torch
import torchaudio

from common.audio import pad_or_trim
from common.data import SLACK_SECONDS, Item, find
from common.errors import UserError, as_user_error, listing, require
from common.metrics import Scores, mean
from tasks.inference import device_of
from tasks.scoring.conversion import ConversionOptions
from tasks.scoring.systems import OutputFolder, Scorer, Sounds, Test, without_extension
from tasks.scoring.voice import SCORING_RATE, read_for_scoring
from tasks.vqvae.inference import UnitModel, encode, unit_statistics

_MFCC_HOP = 320  # 50 frames a second, as the units have
_COLUMNS = "file, onset, offset, phone, previous phone, next phone, speaker"
_GRID = 2**20  # frame distances are rounded to multiples of 1 / _GRID, so that their sums, and so ties, are exact


@dataclass(frozen=True)
class Triphone:
    """One line of an item file. Times are in seconds."""

    file: str
    onset: float
    offset: float
    phone: str
    context: tuple[str, str]  # the previous and the next phone
    speaker: str


def read_item_file(path: Path) -> list[Triphone]:
    """Reads ZeroSpeech's format: seven columns between spaces, under a header line that begins with #."""
    with as_user_error(f"--abx {path} cannot be read as an item file"):
        lines = path.read_text("utf-8-sig").splitlines()
    triphones = []
    for number, line in enumerate(lines, start=1):
        if not line.strip() or line.startswith("#"):
            continue
        try:
            file, onset, offset, phone, previous, following, speaker = line.split()
            triphone = Triphone(file, float(onset), float(offset), phone, (previous, following), speaker)
        except ValueError:
            raise UserError(f"{path} line {number} must have seven columns: {_COLUMNS}") from None
        require(0 <= triphone.onset < triphone.offset < math.inf, f"{path} line {number} must have 0 <= onset < offset")
        triphones.append(triphone)
    return triphones


def has_triplet(triphones: Sequence[Triphone]) -> bool:
    """Whether any A, B and X can be drawn from these."""
    phones = defaultdict(set)  # by context and speaker
    speakers = defaultdict(set)  # by context and phone
    for triphone in triphones:
        phones[triphone.context, triphone.speaker].add(triphone.phone)
        speakers[triphone.context, triphone.phone].add(triphone.speaker)
    return any(len(phones[a.context, a.speaker]) > 1 and len(speakers[a.context, a.phone]) > 1 for a in triphones)


def frames_of(triphone: Triphone, features: np.ndarray, frame_seconds: float) -> np.ndarray:
    """The frames of a file's `features` whose centres lie within the triphone, or else the one nearest frame."""
    centres = (np.arange(len(features)) + 0.5) * frame_seconds
    inside = (centres >= triphone.onset) & (centres <= triphone.offset)
    if inside.any():
        return features[inside]
    middle = (triphone.onset + triphone.offset) / 2
    return features[[np.abs(centres - middle).argmin()]]


def _frame_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The angle over pi between each frame of `first` and each of `second`.

    Frames are vectors (frames, width), or unit ids (frames,), which stand for one-hot vectors.
    """
    if first.ndim == 1:
        return 0.5 * (first[:, None] != second)
    first = first.astype(np.float64)
    second = second.astype(np.float64)
    first_norms = np.linalg.norm(first, axis=1)[:, None]
    second_norms = np.linalg.norm(second, axis=1)
    cosine = first @ second.T / np.maximum(first_norms * second_norms, 1e-30)
    cosine[(first_norms == 0) & (second_norms == 0)] = 1  # FSQ can have a zero code, which is equal to itself
    return np.round(np.arccos(cosine.clip(-1, 1)) / np.pi * _GRID) / _GRID


def dtw_distances(query: np.ndarray, others: Sequence[np.ndarray]) -> np.ndarray:
    """For each of `others`, the cost of its cheapest warping path to `query`, divided by that path's length."""
    rows = len(query)
    lengths = np.array([len(other) for other in others])
    columns = lengths.max()
    # All sequences are aligned at once. Padding lies after the cell that is read for a shorter one, so it is harmless.
    distances = np.zeros((len(others), rows, columns))
    for index, other in enumerate(others):
        distances[index, :, : len(other)] = _frame_distances(query, other)

    cost = np.full((len(others), rows + 1, columns + 1), np.inf)
    cost[:, 0, 0] = 0
    steps = np.zeros(cost.shape)
    for diagonal in range(2, rows + columns + 1):  # the cells of an anti-diagonal do not depend on each other
        i = np.arange(max(1, diagonal - columns), min(rows, diagonal - 1) + 1)
        j = diagonal - i
        previous_cost = np.stack([cost[:, i - 1, j - 1], cost[:, i - 1, j], cost[:, i, j - 1]])
        previous_steps = np.stack([steps[:, i - 1, j - 1], steps[:, i - 1, j], steps[:, i, j - 1]])
        cheapest = previous_cost.argmin(0)  # a tie goes to the diagonal step
        cost[:, i, j] = np.choose(cheapest, previous_cost) + distances[:, i - 1, j - 1]
        steps[:, i, j] = np.choose(cheapest, previous_steps) + 1
    ends = (np.arange(len(others)), rows, lengths)
    return cost[ends] / steps[ends]


def _context_errors(tokens: Sequence[tuple[Triphone, np.ndarray]]) -> dict[tuple[str, str, str, str], float]:
    """The error rates within one context, by A's phone, B's phone, their speaker and X's speaker."""
    indices: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))  # by speaker and phone
    for index, (triphone, _) in enumerate(tokens):
        indices[triphone.speaker][triphone.phone].append(index)
    sequences = [frames for _, frames in tokens]
    with_contrast = [speaker for speaker, phones in indices.items() if len(phones) > 1]  # those with an A and a B

    errors = defaultdict(list)
    for x, x_frames in tokens:
        speakers = [name for name in with_contrast if name != x.speaker and x.phone in indices[name]]
        if not speakers:
            continue
        distances = dtw_distances(x_frames, sequences)
        for speaker in speakers:
            to_a = distances[indices[speaker][x.phone]][:, None]
            for b_phone, b_indices in indices[speaker].items():
                if b_phone != x.phone:
                    to_b = distances[b_indices]
                    error = np.mean((to_a > to_b) + 0.5 * (to_a == to_b))
                    errors[x.phone, b_phone, speaker, x.speaker].append(float(error))
    return {key: mean(values) for key, values in errors.items()}


def abx_error(tokens: Sequence[tuple[Triphone, np.ndarray]]) -> float:
    """The error rate of triphones with their frames: averaged over contexts, then speaker pairs, then phone pairs."""
    in_context_order = sorted(tokens, key=lambda token: token[0].context)
    over_contexts = defaultdict(list)
    for _, same_context in itertools.groupby(in_context_order, key=lambda token: token[0].context):
        for key, error in _context_errors(list(same_context)).items():
            over_contexts[key].append(error)

    over_speakers = defaultdict(list)
    for (a_phone, b_phone, _, _), errors in over_contexts.items():
        over_speakers[a_phone, b_phone].append(mean(errors))
    return mean(mean(errors) for errors in over_speakers.values())


@dataclass
class _Features:
    """What a system makes of one file."""

    frames: np.ndarray  # vectors (frames, width), or unit ids (frames,) that stand for one-hot vectors
    frame_seconds: float
    units: np.ndarray | None = None  # a network's unit ids


def _seconds(sounds: Sounds) -> float:
    return sounds["audio"].stats.samples / sounds["audio"].rate


def _encode(model: UnitModel, item: Item, sounds: Sounds) -> _Features:
    units = encode(model, sounds["audio"])
    require(len(units), "it is shorter than one sample at the model's rate")
    frames = units  # a network without vectors is scored by its ids
    if hasattr(model, "code_vectors"):
        frames = model.code_vectors(torch.tensor(units, device=device_of(model))).detach().cpu().numpy()
    return _Features(frames, model.unit_samples / model.config.sample_rate, units)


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

    def __init__(self, triphones: dict[str, list[Triphone]], model: UnitModel | None) -> None:
        self.triphones = triphones  # by item name
        self.model = model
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
        if self.model:
            scores |= unit_statistics(self.model, self.sequences, self.seconds)
        return scores


def _match_files(triphones: Sequence[Triphone], items: Sequence[Item]) -> dict[str, list[Triphone]]:
    """The triphones by item name. An item file names a file by its base name or its path, without the extension."""
    candidates = defaultdict(list)
    for item in items:
        path = without_extension(item.name)
        for key in {item.name, path, PurePosixPath(path).name}:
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

    def make_scorer(extract: Callable[[Item, Sounds], _Features], model: UnitModel | None = None) -> Scorer:
        def output(item: Item, sounds: Sounds) -> _Features:
            end = max(triphone.offset for triphone in triphones[item.name])
            is_within_file = end <= _seconds(sounds) + SLACK_SECONDS
            require(is_within_file, f"{item_file} has an offset of {end} s, past the file's end")
            return extract(item, sounds)

        tally = _AbxTally(triphones, model)
        return Scorer(output, tally.add, tally.pooled)

    scorers = []
    for system in systems:
        if isinstance(system, OutputFolder):
            scorers.append(make_scorer(partial(_read_features, system)))
        else:
            scorers.append(make_scorer(partial(_encode, system), system))
    return Test([item for item in items if item.name in triphones], scorers, {"MFCC": make_scorer(_mfcc)})
