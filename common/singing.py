"""From a vocal to frames of pitch, loudness and content, and from those to another voice, in chunks.

A model offers `hop`, `chunk_seconds`, `voices` and `infer`. `Ears` hold the extractors, which training uses too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .audio import Blocks, Sound, fit, resample
from .chunks import overlap_add, windows
from .errors import require
from .hub import reported
from .inference import QUIET, device_of

EAR_RATE = 16000
LEVEL = 0.1  # the RMS at which models hear and sing a recording
OVERLAP_FRAMES, FADE_FRAMES = 128, 16
MOST_SEMITONES = 36
Tracks = dict[str, np.ndarray]  # f0, voicing and loudness: a value for each frame


@dataclass
class Ears:
    pitch: Callable[[Blocks, np.ndarray], tuple[np.ndarray, np.ndarray]]
    content: Any

    @classmethod
    def load(cls, features: Any, name: str, layer: int, device: torch.device) -> "Ears":
        """`features` is the module that holds the extractors."""
        with reported(f"the content model {name} could not be loaded: check --content_model"):
            return cls(features.pitch, features.ContentEncoder(name, layer, device))

    @classmethod
    def of(cls, features: Any, model: Any, name: str | None = None) -> "Ears":
        """Those that the model was trained with. `name` says where its encoder has moved to."""
        config = model.config
        ears = cls.load(features, name or config.content_model, config.content_layer, device_of(model))
        require(ears.content.width == config.content_width, f"--content_model must be like {config.content_model}")
        return ears


def level_gain(std: float, peak: float) -> float:
    return min(LEVEL / max(std, QUIET), 0.95 / max(peak, QUIET))


def levelled(sound: Sound, gain: float, offset: float = 0) -> Sound:
    return Sound(sound.rate, 1, lambda: ((block - np.float32(offset)) * np.float32(gain) for block in sound.blocks()))


def loudness(blocks: Blocks, hop: int) -> np.ndarray:
    """The RMS around every `hop`-th sample, under a Hann window of four hops."""
    step, energies = hop // 4, []
    for piece, context in windows(blocks, 256 * hop, 256 * hop, 1):
        whole = fit(piece[0, context:], math.ceil((piece.shape[1] - context) / hop) * hop)
        energies.append(np.square(whole).reshape(-1, step).mean(1))
    window = np.hanning(18)[1:-1]
    return np.sqrt(np.convolve(np.concatenate(energies), window / window.sum())[7:-8:4])


def follow(sound: Sound, hop: int, ears: Ears) -> Tracks:
    """The tracks of a whole mono recording that is already at `LEVEL`."""
    level = loudness(sound.blocks(), hop)
    blocks = (block[0] for block in sound.to(EAR_RATE, 1).blocks())
    f0, voicing = ears.pitch(blocks, np.arange(len(level)) * hop / sound.rate)
    return {"f0": f0.astype(np.float32), "voicing": voicing.astype(np.float32), "loudness": level.astype(np.float32)}


def content_of(audio: np.ndarray, rate: int, hop: int, ears: Ears, speed: float = 1.0) -> np.ndarray:
    """(frames, width). At another `speed` the encoder hears pitch and formants scaled, but the frames stay in place."""
    times = np.arange(math.ceil(len(audio) / hop)) * hop / rate / speed
    return ears.content(resample(audio, rate * speed, EAR_RATE) / LEVEL, times)


def phases(f0: np.ndarray, start: float, frame_seconds: float) -> np.ndarray:
    """The wrapped phase in cycles at each frame of a gliding pitch, summed in float64."""
    steps = (f0[:-1].astype(np.float64) + f0[1:]) / 2 * frame_seconds
    return (start + np.concatenate([[0], np.cumsum(steps % 1)])) % 1


def median_f0(tracks: Tracks) -> float:
    voiced = tracks["f0"][tracks["voicing"] >= 0.5]
    return float(np.median(voiced if len(voiced) else tracks["f0"]))


def white_noise(first: int, frames: int, hop: int) -> np.ndarray:
    """Noise that depends on the position alone, so that overlapping chunks hold the same."""
    groups = range(first // 64, (first + frames) // 64 + 1)
    noise = np.concatenate([np.random.default_rng(group).standard_normal(64 * hop, np.float32) for group in groups])
    return noise[first % 64 * hop :][: frames * hop]


def check_flags(text: str, blend: float | None) -> float | None:
    """Checks --transpose and --blend, and gives the semitones, or None for `auto`."""
    require(0 <= (blend or 0) <= 1, "--blend must be between 0 and 1")
    try:
        semitones = None if text == "auto" else float(text)
    except ValueError:
        semitones = math.nan
    limits = f"a number of semitones from -{MOST_SEMITONES} to {MOST_SEMITONES}"
    require(semitones is None or abs(semitones) <= MOST_SEMITONES, f"--transpose takes auto or {limits}, not {text!r}")
    return semitones


class Vocal:
    """A source, after one streaming pass for its level and tracks."""

    def __init__(self, model: Any, ears: Ears, sound: Sound) -> None:
        mono = sound.to(model.config.sample_rate, 1)
        require(mono.stats.samples, "it is shorter than one sample at the model's rate")
        self.model, self.ears, self.gain = model, ears, level_gain(mono.stats.level, mono.stats.peak)
        self.sound = levelled(mono, self.gain, mono.stats.mean.item())
        self.tracks = follow(self.sound, model.hop, ears)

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
                content = content_of(audio, rate, hop, self.ears)
                span = slice(first, first + len(content))
                arrays = {name: track[span] for name, track in self.tracks.items()}
                arrays |= {"content": content, "noise": white_noise(first, len(content), hop)}
                frames = {name: torch.from_numpy(x).to(device)[None] for name, x in arrays.items()}
                frames["singer"] = torch.tensor([singer], device=device)
                share = model.config.blend if blend is None else blend
                frames["content"] = model.voices.blend(frames["content"], singer, share)
                wanted = model.own_f0(frames)[0].cpu().numpy() if auto_f0 else arrays["f0"]
                f0[settled : span.stop], settled = wanted[settled - first :] * 2 ** (semitones / 12), span.stop
                phase[span] = phases(f0[span], phase[first], hop / rate)
                for name, track in (("f0", f0), ("phase", phase)):
                    frames[name] = torch.from_numpy(track[span].astype(np.float32)).to(device)[None]
                sung = model.infer(frames, **options)[0, : 3 if parts else 1].float().cpu().numpy()
                return with_loudness(sung, arrays["loudness"], hop)[None, :, : len(audio)] / np.float32(self.gain)

            size = round(model.chunk_seconds * 44100 / hop) * hop
            return overlap_add(numbered(), process, size, OVERLAP_FRAMES * hop, fade=FADE_FRAMES * hop, align=hop)

        return Sound(rate, 3 if parts else 1, blocks)


def with_loudness(sung: np.ndarray, wanted: np.ndarray, hop: int) -> np.ndarray:
    """Turns all channels up or down smoothly until the first has the `wanted` loudness, by at most 20 dB up."""
    padded = (np.pad(np.square(x), 2, "edge") for x in (wanted, loudness([sung[:1]], hop)))
    target, found = (np.convolve(x, np.hanning(7)[1:-1], "valid") for x in padded)
    gain = np.sqrt(np.minimum(target / (found + 1e-20), 100))
    return sung * np.interp(np.arange(sung.shape[1]) / hop, np.arange(len(gain)), gain).astype(np.float32)
