"""Covers: a converted vocal, mixed with the rest of its song (--separator) or a backing track (--accompaniment)."""

from collections.abc import Callable
from dataclasses import replace
from os import fspath
from pathlib import Path

import numpy as np
import scipy

from common.audio import SILENCE_RMS, Blocks, Sound, open_sound
from common.errors import as_user_error, require
from tasks.inference import InferOptions, Job, with_progress_bar
from tasks.loading import load_checkpoint
from tasks.registry import select, task_module
from tasks.scoring.streams import spooled, stacked
from tasks.svc.features import frame_rms

DEFAULT_GATE = 30.0  # --gate for a separated vocal, in dB
PARTS = ("cover", "vocals", "original_vocals", "accompaniment")  # the files of --keep_parts
_FRAME_SECONDS = 0.01
_HOLD_FRAMES = 20  # the gate stays open for this long on both sides of the singing, for its consonants and breaths
_FADE_FRAMES = 5


def gated(vocal: Sound, decibels: float | None) -> Sound:
    """The vocal, with digital silence wherever it is more than `decibels` below the level of its singing.

    A converter would otherwise sing whatever has bled into the rests.
    """
    if not decibels or not vocal.stats.peak:
        return vocal
    hop = 4 * round(_FRAME_SECONDS * vocal.rate / 4)  # `frame_rms` works in quarters of a hop
    powers = np.square(frame_rms(vocal.to(vocal.rate, 1).blocks(), hop), dtype=np.float64)
    if not powers.any():  # the channels cancel
        return vocal
    singing_power = np.average(powers, weights=powers)  # unlike the plain mean, it does not fall with longer rests
    is_sung = powers >= singing_power * 10 ** (-decibels / 10)
    is_open = scipy.ndimage.maximum_filter1d(is_sung, 2 * _HOLD_FRAMES + 1)
    frame_gains = scipy.ndimage.uniform_filter1d(_FADE_FRAMES * is_open.astype(int), _FADE_FRAMES) / _FADE_FRAMES
    frame_positions = hop * np.arange(len(frame_gains), dtype=np.float64)

    def blocks() -> Blocks:
        start = 0
        for block in vocal.blocks():
            positions = start + np.arange(block.shape[1])
            yield block * np.interp(positions, frame_positions, frame_gains).astype(np.float32)
            start += block.shape[1]

    return Sound(vocal.rate, vocal.channels, blocks)


def load_vocal_separator(checkpoint: str, device: str, args: InferOptions) -> Callable[[Sound], Sound]:
    """Loads --separator, and returns a function from a song to its vocal."""
    model, task = load_checkpoint(fspath(checkpoint), device, args.network_file)
    require(task == "separate", f"--separator must be a model that separates music, but {checkpoint} is for {task}")
    separation = task_module(task, "inference")
    options = select(separation.Options, args.all_flags)
    stem = options.two_stems or "vocals"
    sources = model.config.sources
    remedy = f"name the one that holds the voice as --two_stems, from {', '.join(sources)}"
    require(stem in sources, f"--separator {checkpoint} has no stem called {stem}: {remedy}")
    separate = separation.make_job(model, replace(options, two_stems=stem)).process

    def separate_vocal(song: Sound) -> Sound:
        vocal_and_rest = separate(song)
        return Sound(song.rate, song.channels, lambda: (block[: song.channels] for block in vocal_and_rest.blocks()))

    return separate_vocal


def remix(song: Sound, vocal: Sound, converted: Sound, keep_parts: bool) -> Sound:
    """The song with the mono `converted` in place of `vocal`. With `keep_parts`, the channels of all `PARTS` in turn.

    In each channel the new vocal gets the RMS level of the old one, which keeps the balance and the panning.
    """
    converted = converted.to(song.rate, 1)
    gains = vocal.stats.std / max(converted.stats.level, SILENCE_RMS)  # (channels, 1)
    aligned = stacked([song, vocal, converted], song.stats.samples)

    def blocks() -> Blocks:
        for block in aligned.blocks():
            mixture, old_vocal, mono = np.split(block, [song.channels, 2 * song.channels])
            accompaniment = mixture - old_vocal  # so what the gate took from the vocal stays in the song
            new_vocal = gains * mono
            cover = accompaniment + new_vocal
            yield np.concatenate([cover, new_vocal, old_vocal, accompaniment]) if keep_parts else cover

    return Sound(song.rate, song.channels * (len(PARTS) if keep_parts else 1), blocks)


def open_accompaniment(file: Path) -> Sound:
    with as_user_error(f"--accompaniment {file} cannot be read"):
        sound = open_sound(Path(file))
        require(sound.stats.samples, "it holds no audio")
    return sound


def stems_job(accompaniment: Sound, convert: Callable[[Sound], Sound], gate: float | None, keep_parts: bool) -> Job:
    """Builds the job that mixes each converted vocal with `accompaniment`. Both start together."""

    def process(source: Sound) -> Sound:
        source = gated(source, gate)
        converted = spooled(with_progress_bar(convert(source), source.stats.samples / source.rate, "Converting"))
        channels = max(source.channels, accompaniment.channels)
        vocal = source.to(accompaniment.rate, channels)
        samples = max(vocal.stats.samples, accompaniment.stats.samples)
        stems = stacked([vocal, accompaniment.to(vocal.rate, channels)], samples)
        song = Sound(vocal.rate, channels, lambda: (block[:channels] + block[channels:] for block in stems.blocks()))
        return remix(song, vocal, converted, keep_parts)

    return Job(process, stems=PARTS if keep_parts else ())


def cover_job(
    separate_vocal: Callable[[Sound], Sound], convert: Callable[[Sound], Sound], gate: float | None, keep_parts: bool
) -> Job:
    """Builds the job that covers each song. Each model runs once, and its result waits in a temporary file."""
    gate = DEFAULT_GATE if gate is None else gate

    def process(song: Sound) -> Sound:
        seconds = song.stats.samples / song.rate
        vocal = gated(spooled(with_progress_bar(separate_vocal(song), seconds, "Separating")), gate)
        converted = spooled(with_progress_bar(convert(vocal), seconds, "Converting"))
        return remix(song, vocal, converted, keep_parts)

    return Job(process, stems=PARTS if keep_parts else ())
