"""Extending the bandwidth of a recording of any length. Axes: B batch, C channels, T samples."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common.audio import Blocks, Sound
from common.errors import require
from tasks.bwe.mixed import lower_bandwidths, where_missing
from tasks.bwe.repair import dc_offset, without_dc_offset, without_images
from tasks.bwe.sinc import upsample, uses_sinc
from tasks.chunks import overlap_add
from tasks.contract import AudioModel, Config
from tasks.degrade.bandwidth import MIN_BANDWIDTH, PASSBAND_SHARE, find_bandwidth
from tasks.inference import InferOptions, Job, infer_array
from tasks.scoring.streams import stacked

_FULL_BAND_SHARE = 0.73  # fraction of the model's Nyquist frequency above which a bandwidth counts as full


class BandwidthConfig(Config, Protocol):
    """What bandwidth extension asks of a network's config."""

    @property
    def input_rate(self) -> int:
        """The one input sample rate that the network is trained for, or 0 if it is trained for many."""


class BandwidthExtender(AudioModel, Protocol):
    """What bandwidth extension asks of a network."""

    @property
    def config(self) -> BandwidthConfig: ...

    @property
    def hop(self) -> int:
        """Samples between frames. Chunks begin at multiples of it."""

    def infer(self, wave: Tensor, keep: float) -> Tensor:
        """Narrow-band speech (B, 1, T), already at the output rate, to the same shape with its high band.

        Below `keep` Hz the input passes unchanged, except that missing bass may be added.
        """


CONTRACT = BandwidthExtender


def trial(model: BandwidthExtender, samples: int) -> tuple[Tensor, tuple[int, ...]]:
    """The network's output for a clip of noise, and the shape that it should have."""
    return model.infer(0.1 * torch.randn(1, 1, samples), keep=model.config.sample_rate / 8), (1, 1, samples)


@dataclass(kw_only=True)
class Options(InferOptions):
    """Bandwidth extension."""

    input_rate: int | None = None  # treat the input as if recorded at this sample rate (default: detected)


def is_full_band(model: BandwidthExtender, bandwidth: float) -> bool:
    """Whether `bandwidth` Hz is so near the model's Nyquist frequency that the audio is left as it is."""
    return bandwidth > _FULL_BAND_SHARE * model.config.sample_rate / 2


def extend(model: BandwidthExtender, sound: Sound, bandwidth: float, only_where_missing: bool = False) -> Sound:
    """Generates each channel's band above `bandwidth` Hz, at the model's rate. A full-band sound is only resampled.

    With `only_where_missing`, the passages and channels that have that band stay as they are.
    """
    rate = model.config.sample_rate
    hop = model.hop
    resampled = sound.to(rate, sound.channels)
    if is_full_band(model, bandwidth):
        return resampled

    keep = PASSBAND_SHARE * bandwidth
    if uses_sinc(model.config):
        upsampled = upsample(sound.to(model.config.input_rate, sound.channels), rate)
        resampled = stacked([upsampled], round(sound.stats.samples * rate / sound.rate))  # at the input's duration
        keep = model.config.input_rate / 2

    def process(chunks: np.ndarray) -> np.ndarray:
        """Narrow-band chunks (B, C, T) to wide-band ones. Digital silence stays silent."""
        offset = dc_offset(chunks, rate) if only_where_missing else 0
        mono_chunks = (chunks - offset).reshape(-1, 1, chunks.shape[-1])  # (B * C, 1, T)
        extended = infer_array(model, mono_chunks, keep=keep).reshape(chunks.shape)
        if only_where_missing:
            extended = where_missing(chunks, extended + offset, bandwidth, rate)  # the offset has no steps
        has_signal = chunks.any(-1, keepdims=True)
        return extended * has_signal

    def blocks() -> Blocks:
        # All chunks share one grid of frames. The cross-fade is short, because two chunks' high bands are
        # uncorrelated noise, whose level would dip during a long one.
        chunk_frames = round(model.chunk_seconds * rate / hop)
        overlap_frames = chunk_frames // 6
        return overlap_add(
            resampled.blocks(), process, chunk_frames * hop, overlap_frames * hop, fade=hop // 2, align=hop
        )

    return Sound(rate, sound.channels, blocks)


def detect_bandwidths(model: BandwidthExtender, sound: Sound) -> list[float]:
    """Any lower bandwidths that only parts of the recording have, in rising order, and last the whole one's, in Hz."""
    overall = find_bandwidth(sound)
    if model.config.input_rate:  # it can extend from only one bandwidth
        return [overall]
    lower = [bandwidth for bandwidth in lower_bandwidths(sound, overall) if not is_full_band(model, bandwidth)]
    return [*lower, overall]


def extend_from_each(model: BandwidthExtender, sound: Sound, bandwidths: list[float]) -> Sound:
    """Extends every part of a recording from its own bandwidth, given the result of `detect_bandwidths`."""
    *lower, overall = bandwidths
    for bandwidth in lower:
        sound = extend(model, sound, bandwidth, only_where_missing=True)
    return extend(model, sound if is_full_band(model, overall) else without_dc_offset(sound), overall)


def make_job(model: BandwidthExtender, args: Options) -> Job:
    """Builds the job that extends each input from its detected bandwidth, or from the one that --input_rate gives."""
    min_rate = 2 * MIN_BANDWIDTH
    require(args.input_rate is None or args.input_rate >= min_rate, f"--input_rate must be at least {min_rate}")

    def process(sound: Sound) -> Sound:
        filtered = without_images(sound)
        bandwidths = [min(args.input_rate, sound.rate) / 2] if args.input_rate else detect_bandwidths(model, filtered)
        *lower, bandwidth = bandwidths
        require(bandwidth >= MIN_BANDWIDTH, f"its rate is under the {min_rate} Hz that extension needs")

        full_band = is_full_band(model, bandwidth)
        trained_rate = model.config.input_rate
        if trained_rate and not full_band and args.input_rate != trained_rate:
            problem = f"its bandwidth is {bandwidth:.0f} Hz, and this model was trained only for {trained_rate // 2} Hz"
            remedy = f"use another model, or give --input_rate {trained_rate} to run it all the same"
            require(abs(2 * bandwidth / trained_rate - 1) <= 0.1, f"{problem}: {remedy}")
        if not args.quiet:
            action = "full band, left as it is" if full_band else "extending"
            tqdm.write(f"Bandwidth {bandwidth / 1000:.1f} kHz: {action}.")
            for lower_bandwidth in lower:
                tqdm.write(f"Parts of it end at {lower_bandwidth / 1000:.1f} kHz: extending those from there.")

        return extend_from_each(model, sound if full_band and not lower else filtered, bandwidths)

    return Job(process)


def extend_detected(model: BandwidthExtender, sound: Sound) -> Sound:
    """Extends a recording from the bandwidths that it is found to have, as infer.py does by default."""
    return make_job(model, Options(quiet=True)).process(sound)
