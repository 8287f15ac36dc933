"""The ABX error across speakers, as ZeroSpeech defines it.

A and B are triphones by one speaker that differ in their middle phone. X is A's triphone by another speaker. It is an
error when X lies nearer to B than to A.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.errors import UserError, require
from common.metrics import mean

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
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise UserError(f"--abx {path} cannot be read as an item file ({error})") from None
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
