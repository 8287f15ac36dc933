"""Extending the bandwidth of a recording of any length."""

from typing import Any, Protocol

import numpy as np
from torch import Tensor
from tqdm import tqdm

from common.audio import Blocks, Sound
from common.chunks import overlap_add
from common.errors import require, warn
from tasks.arrays import infer_array
from tasks.base import AudioModel, Config, InferOptions
from tasks.bwe.bandwidth import MIN_BANDWIDTH, PASSBAND_SHARE, find_bandwidth
from tasks.job import Job


class BandwidthConfig(Config, Protocol):
    @property
    def input_rate(self) -> int:
        """The one input sample rate that the network is trained for, or 0 if it is trained for many."""


class BandwidthExtender(AudioModel, Protocol):
    """What bandwidth extension asks of a network. Axes: B batch, T samples."""

    @property
    def config(self) -> BandwidthConfig: ...

    @property
    def hop(self) -> int:
        """Samples between frames. Chunks begin at multiples of it."""

    def infer(self, wave: Tensor, keep: float) -> Tensor:
        """Narrow-band speech (B, 1, T), already at the output rate, to the same shape with its high band.

        Below `keep` Hz the input passes unchanged.
        """


def is_full_band(model: Any, bandwidth: float) -> bool:
    return bandwidth > 0.73 * model.config.sample_rate / 2


def extend(model: Any, sound: Sound, bandwidth: float) -> Sound:
    """Adds treble above `bandwidth` Hz, at the model's rate. A full-band sound is only resampled."""
    rate, hop = model.config.sample_rate, model.hop
    plain = sound.to(rate, sound.channels)
    if is_full_band(model, bandwidth):
        return plain

    def process(chunks: np.ndarray) -> np.ndarray:
        extended = infer_array(model, chunks.reshape(-1, 1, chunks.shape[-1]), keep=PASSBAND_SHARE * bandwidth).reshape(
            chunks.shape
        )
        return extended * chunks.any(-1, keepdims=True)

    def blocks() -> Blocks:
        # Chunks share one grid of frames and fade quickly, since a slow fade between unlike noises would dip.
        frames = round(model.chunk_seconds * rate / hop)
        return overlap_add(plain.blocks(), process, frames * hop, frames // 6 * hop, fade=hop // 2, align=hop)

    return Sound(rate, sound.channels, blocks)


def bwe_job(model: Any, args: InferOptions) -> Job:
    require(
        args.input_rate is None or args.input_rate >= 2 * MIN_BANDWIDTH,
        f"--input_rate must be at least {2 * MIN_BANDWIDTH}",
    )

    def process(sound: Sound) -> Sound:
        bandwidth = min(args.input_rate, sound.rate) / 2 if args.input_rate else find_bandwidth(sound)
        require(bandwidth >= MIN_BANDWIDTH, f"its rate is under the {2 * MIN_BANDWIDTH} Hz that extension needs")
        full, trained = is_full_band(model, bandwidth), model.config.input_rate
        if not args.quiet:
            tqdm.write(f"Bandwidth {bandwidth / 1000:.1f} kHz: {'full band, left as it is' if full else 'extending'}.")
        if trained and not full and abs(2 * bandwidth / trained - 1) > 0.1:
            warn(f"this model was trained only for a bandwidth of {trained / 2000:.1f} kHz")
        return extend(model, sound, bandwidth)

    return Job(process)
