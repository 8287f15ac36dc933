"""Loudness and true peaks by ITU-R BS.1770, and bringing a recording to a given loudness."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

import av
import numpy as np
import scipy

from common.audio import Sound, open_sound, scaled, to_frame, write
from common.errors import UserError, warn
from tasks.chunks import overlap_add

GATE_LUFS = -70  # the standard leaves out all that is quieter
MAX_TRUE_PEAK_DB = -1.1  # -1 dB, with a margin for other meters


def _filtered(sound: Sound, name: str, options: str) -> Iterator[av.AudioFrame]:
    """The frames that one of FFmpeg's filters makes of the sound."""
    layout = "5.1" if sound.channels == 6 else f"{sound.channels} channels"  # the standard weights 5.1's channels
    graph = av.filter.Graph()
    source = graph.add_abuffer(sample_rate=sound.rate, format="flt", layout=layout)
    graph.link_nodes(source, graph.add(name, options), graph.add("abuffersink")).configure()
    frames = (to_frame(block, sound.rate, layout) for block in sound.blocks() if block.size)
    for frame in itertools.chain(frames, [None]):  # None flushes the filter
        graph.push(frame)
        with suppress(BlockingIOError, EOFError):  # it needs more audio, or has finished
            while True:
                yield cast(av.AudioFrame, graph.pull())


def integrated_loudness(sound: Sound) -> float:
    """The loudness in LUFS. It is `GATE_LUFS` for silence, and for less than 0.4 s."""
    sound = sound.to(max(sound.rate, 8000), sound.channels)  # the weighting filter is unstable at very low rates
    loudness = float(GATE_LUFS)
    for frame in _filtered(sound, "ebur128", "metadata=1"):  # each whole frame carries the loudness so far
        loudness = float(frame.metadata.get("lavfi.r128.I", loudness))
    return loudness


def true_peak_db(sound: Sound) -> float:
    """The highest level at or between the samples."""
    oversampled = _filtered(sound, "aresample", str(8 * sound.rate))
    return 20 * np.log10(max(np.abs(frame.to_ndarray()).max() for frame in oversampled))


def limited(sound: Sound, ceiling_db: float, seconds: float) -> Sound:
    """The sound, turned down for `seconds` around each true peak over the ceiling. FFmpeg's limiter misses those."""
    ceiling = 10 ** (ceiling_db / 20)
    size = round(seconds * sound.rate) | 1

    def process(chunks: np.ndarray) -> np.ndarray:
        levels = np.abs(scipy.signal.resample_poly(chunks, 4, 1, axis=-1)).max((0, 1))  # the channels share one gain
        held_peaks = scipy.ndimage.maximum_filter1d(levels, 4 * size)[::4]
        return chunks * scipy.ndimage.uniform_filter1d(ceiling / np.maximum(held_peaks, ceiling), size)

    rate = sound.rate
    return Sound(rate, sound.channels, lambda: overlap_add(sound.blocks(), process, 2 * rate, rate // 10, fade=0))


def with_loudness(sound: Sound, lufs: float, kind: str = "wav", bitrate: int | None = None) -> Sound:
    """The sound at this loudness, with its true peaks limited, as it will be decoded from a file of this `kind`.

    Limiting lowers the loudness, and a codec raises the peaks. So trial files correct the gain and the ceiling.
    """
    normalised = scaled(sound, 1 / (sound.stats.peak or 1))  # this keeps a very quiet recording above the gate
    measured = integrated_loudness(normalised)
    if measured <= GATE_LUFS:
        warn("--loudness leaves this result as it is: it is silent, or shorter than 0.4 s")
        return sound

    gain_db = lufs - measured
    ceiling_db = MAX_TRUE_PEAK_DB - 0.2
    with tempfile.TemporaryDirectory() as folder:
        trial = Path(folder, f"trial.{kind}")
        for _ in range(12):
            # A limiter that acts within a pitch period distorts, so it gets faster only as it costs more loudness.
            seconds = max(0.015 / 2 ** (max(gain_db + measured - lufs, 0) / 3), 0.001)
            result = limited(scaled(normalised, 10 ** (gain_db / 20)), ceiling_db, seconds)
            write([trial], result, kind, bitrate)
            shortfall = lufs - integrated_loudness(open_sound(trial))
            overshoot_db = true_peak_db(open_sound(trial)) - MAX_TRUE_PEAK_DB
            if abs(shortfall) < 0.2 and overshoot_db <= 0:
                return result
            if overshoot_db > 0:  # before limiting, the peak is at `gain_db`, which may be under the ceiling
                ceiling_db = min(ceiling_db, gain_db) - overshoot_db - 0.2
            gain_db += 1.5 * shortfall if shortfall > 0 else shortfall  # the limiter takes back part of a rise
    raise UserError(f"it cannot reach --loudness {lufs:g} with its peaks under -1 dB: choose a lower loudness")
