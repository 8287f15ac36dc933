"""Converting a vocal of any length to another voice."""

import math
from functools import lru_cache
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common.audio import Blocks, Sound
from common.chunks import overlap_add
from common.errors import require
from models.voices import Frames, VoiceConfig, Voices
from tasks.arrays import device_of
from tasks.base import AudioModel, InferOptions, speaker_index
from tasks.job import Job
from tasks.svc.features import (
    FeatureExtractors,
    extract_content,
    extract_f0_and_loudness,
    frame_phases,
    frame_rms,
    median_f0,
    normalising_gain,
    with_gain,
)

OVERLAP_FRAMES, FADE_FRAMES = 128, 16
MAX_SEMITONES = 36


class VoiceConverter(AudioModel, Protocol):
    """What singing voice conversion asks of a network. Axes: B batch, N frames."""

    @property
    def config(self) -> VoiceConfig: ...

    @property
    def voices(self) -> Voices:
        """Each singer's median F0 and stored content frames."""

    @property
    def hop(self) -> int:
        """Samples between frames."""

    def infer(self, frames: Frames) -> Tensor:
        """The features of models/voices.py to (B, 3, N * hop): the voice, its harmonic part and its noise part."""

    def singer_axes(self) -> dict[str, int]:
        """For --init_from only: the name of each tensor that holds one slice per singer, and the axis."""


@runtime_checkable
class PredictsPitch(Protocol):
    """What --auto_f0 asks of a `VoiceConverter`. Its `infer` also takes the keyword `noise_scale`."""

    def own_f0(self, frames: Frames) -> Tensor:
        """The F0 in Hz, (B, N), at which the singer would say this content."""


def noise_at(first: int, frames: int, hop: int) -> np.ndarray:
    """Noise that depends on the position alone, so that overlapping chunks hold the same."""
    groups = range(first // 64, (first + frames) // 64 + 1)
    noise = np.concatenate([np.random.default_rng(group).standard_normal(64 * hop, np.float32) for group in groups])
    return noise[first % 64 * hop :][: frames * hop]


def parse_conversion_flags(text: str, blend: float | None) -> float | None:
    """Checks --transpose and --blend, and gives the semitones, or None for `auto`."""
    require(0 <= (blend or 0) <= 1, "--blend must be between 0 and 1")
    try:
        semitones = None if text == "auto" else float(text)
    except ValueError:
        semitones = math.nan
    limits = f"a number of semitones from -{MAX_SEMITONES} to {MAX_SEMITONES}"
    require(semitones is None or abs(semitones) <= MAX_SEMITONES, f"--transpose takes auto or {limits}, not {text!r}")
    return semitones


class AnalysedVocal:
    """A source, after one streaming pass for its level and tracks."""

    def __init__(self, model: Any, extractors: FeatureExtractors, sound: Sound) -> None:
        mono = sound.to(model.config.sample_rate, 1)
        require(mono.stats.samples, "it is shorter than one sample at the model's rate")
        self.model, self.extractors, self.gain = model, extractors, normalising_gain(mono.stats.level, mono.stats.peak)
        self.sound = with_gain(mono, self.gain, mono.stats.mean.item())
        self.tracks = extract_f0_and_loudness(self.sound, model.hop, extractors)

    def octaves_to(self, singer: int) -> int:
        """The whole octaves that bring the median pitch nearest to the singer's, in semitones."""
        return 12 * round(math.log2(self.model.voices.median_f0[singer].item() / median_f0(self.tracks)))

    def convert(
        self,
        singer: int,
        semitones: float = 0,
        blend: float | None = None,
        auto_f0: bool = False,
        parts: bool = False,
        **options: float,
    ) -> Sound:
        """The vocal in the singer's voice, at the source's loudness from moment to moment.

        `parts` adds the harmonic and the noise part as channels. `options` go to the model's `infer`.
        """
        model, hop, rate, device = self.model, self.model.hop, self.sound.rate, device_of(self.model)

        def numbered() -> Blocks:
            """Adds each sample's frame number as a channel, from which a chunk learns its place."""
            position = 0
            for block in self.sound.blocks():
                yield np.vstack([block, np.arange(position, position + block.shape[1]) // hop], dtype=np.float32)
                position += block.shape[1]

        def blocks() -> Blocks:
            # Pitch and phase are settled once for each frame, so that chunks agree where they overlap.
            f0, phase, settled = self.tracks["f0"].copy(), np.zeros(len(self.tracks["f0"])), 0

            @torch.no_grad()
            def process(chunks: np.ndarray) -> np.ndarray:
                nonlocal settled
                audio, first = chunks[0, 0], int(chunks[0, 1, 0])
                content = extract_content(audio, rate, hop, self.extractors)
                span = slice(first, first + len(content))
                arrays = {name: track[span] for name, track in self.tracks.items()}
                arrays |= {"content": content, "noise": noise_at(first, len(content), hop)}
                frames = {name: torch.from_numpy(x).to(device)[None] for name, x in arrays.items()}
                frames["singer"] = torch.tensor([singer], device=device)
                share = model.config.blend if blend is None else blend
                frames["content"] = model.voices.blend(frames["content"], singer, share)
                wanted = model.own_f0(frames)[0].cpu().numpy() if auto_f0 else arrays["f0"]
                f0[settled : span.stop], settled = wanted[settled - first :] * 2 ** (semitones / 12), span.stop
                phase[span] = frame_phases(f0[span], phase[first], hop / rate)
                for name, track in (("f0", f0), ("phase", phase)):
                    frames[name] = torch.from_numpy(track[span].astype(np.float32)).to(device)[None]
                sung = model.infer(frames, **options)[0, : 3 if parts else 1].float().cpu().numpy()
                return match_loudness(sung, arrays["loudness"], hop)[None, :, : len(audio)] / np.float32(self.gain)

            size = round(model.chunk_seconds * 44100 / hop) * hop
            return overlap_add(numbered(), process, size, OVERLAP_FRAMES * hop, fade=FADE_FRAMES * hop, align=hop)

        return Sound(rate, 3 if parts else 1, blocks)


def match_loudness(sung: np.ndarray, wanted: np.ndarray, hop: int) -> np.ndarray:
    """Turns all channels up or down smoothly until the first has the `wanted` loudness, by at most 20 dB up."""
    padded = (np.pad(np.square(x), 2, "edge") for x in (wanted, frame_rms([sung[:1]], hop)))
    target, found = (np.convolve(x, np.hanning(7)[1:-1], "valid") for x in padded)
    gain = np.sqrt(np.minimum(target / (found + 1e-20), 100))
    return sung * np.interp(np.arange(sung.shape[1]) / hop, np.arange(len(gain)), gain).astype(np.float32)


@lru_cache(maxsize=1)
def cached_extractors(model: Any, content_model: str | None) -> FeatureExtractors:
    """Kept, for programs that make a job for each singer or key."""
    return FeatureExtractors.of(model, content_model)


def svc_job(model: Any, args: InferOptions) -> Job:
    config, semitones = model.config, parse_conversion_flags(args.transpose, args.blend)
    singer = speaker_index(config.singers, args.speaker)
    options = {} if args.noise_scale is None else {"noise_scale": args.noise_scale}
    require(hasattr(model, "own_f0") or not (args.auto_f0 or options), "--auto_f0 and --noise_scale need a paper model")
    require(0 <= (args.noise_scale or 0) <= 2, "--noise_scale must be between 0 and 2")
    require(not (args.auto_f0 and semitones is None), "--auto_f0 already moves into the singer's range: drop auto")
    extractors = cached_extractors(model, args.content_model)

    def process(sound: Sound) -> Sound:
        vocal = AnalysedVocal(model, extractors, sound)
        shift = vocal.octaves_to(singer) if semitones is None else semitones
        if semitones is None and not args.quiet:
            found, usual = median_f0(vocal.tracks), model.voices.median_f0[singer]
            tqdm.write(f"Median pitch {found:.0f} Hz, and {usual:.0f} Hz in the singer: transposing by {shift:+}.")
        return vocal.convert(singer, shift, args.blend, args.auto_f0, False, **options)

    return Job(process)
