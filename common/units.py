"""Speech to units and back, in chunks; unit files; and the statistics of a set of units.

A model offers `encode`, `decode`, `input_gain`, `unit_samples` and `codes`.
"""

import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import torch

from .audio import BLOCK, Blocks, Sound, fit
from .chunks import overlap_add, windows
from .errors import UserError, require
from .files import write_text
from .inference import QUIET, device_of
from .metrics import Scores

DEFAULT_LOUDNESS = -23.0  # LUFS, for units without a source
CONTEXT_UNITS = 60  # by which chunks overlap


def loudness(sound: Sound) -> float:
    """Integrated loudness of mono audio in LUFS (BS.1770), streamed. Only the relative gate applies."""
    tangent = math.tan(math.pi * 1681.97 / sound.rate)
    shelf = scipy.signal.bilinear(
        [1.5849, 1.2587 * tangent / 0.7072, tangent**2], [1, tangent / 0.7072, tangent**2], 0.5
    )
    sections = np.concatenate(
        [[np.concatenate(shelf)], scipy.signal.butter(1, 38.1, "high", fs=sound.rate, output="sos").repeat(2, 0)]
    )
    state, energies, step = np.zeros((3, 2)), [], sound.rate // 10
    for piece, context in windows(sound.blocks(), step, step, 1):
        weighted, state = scipy.signal.sosfilt(sections, piece[0, context:], zi=state)
        energies.append(np.square(weighted).mean())
    blocks = np.convolve(energies, np.ones(min(4, len(energies))), "valid") / min(4, len(energies))
    return -0.691 + 10 * math.log10(blocks[blocks >= blocks.mean() / 10].mean() + 1e-30)


def in_chunks(model: Any, blocks: Blocks, process: Callable[[torch.Tensor], torch.Tensor], fade: int) -> Blocks:
    """Runs `process` on whole units' worth of samples, (1, samples) to the same."""
    unit = model.unit_samples

    @torch.no_grad()
    def padded(chunks: np.ndarray) -> np.ndarray:
        whole = torch.from_numpy(fit(chunks[0], math.ceil(chunks.shape[-1] / unit) * unit)).to(device_of(model))
        return process(whole).float().cpu().numpy()[None, :, : chunks.shape[-1]]

    size = round(model.chunk_seconds * model.config.sample_rate / unit) * unit
    return overlap_add(blocks, padded, size, min(CONTEXT_UNITS, size // unit // 2) * unit, fade=fade, align=unit)


def encode(model: Any, sound: Sound) -> np.ndarray:
    """One id for every `unit_samples`, the last of which may be partial."""
    speech, unit = sound.to(model.config.sample_rate, 1), model.unit_samples
    gain = np.float32(model.input_gain(max(speech.stats.level, QUIET), max(speech.stats.peak, QUIET)))
    scaled = ((block - speech.stats.mean) * gain for block in speech.blocks())
    # Each id is repeated for its samples, so that the one way of chunking serves here too.
    held = in_chunks(model, scaled, lambda wave: model.encode(wave).repeat_interleave(unit, 1), fade=0)
    return np.concatenate([np.zeros(0), *(np.rint(block[0, ::unit]) for block in held)]).astype(np.int64)


def decode(model: Any, units: np.ndarray, speaker: int, samples: int = 0, level: float = DEFAULT_LOUDNESS) -> Sound:
    """Speech at `level` LUFS. It waits in a temporary file until its own loudness is known."""
    unit, rate, spool = model.unit_samples, model.config.sample_rate, tempfile.TemporaryFile()  # noqa: SIM115
    held = (
        np.repeat(units[None, start : start + 100], unit, 1).astype(np.float32) for start in range(0, len(units), 100)
    )
    for block in in_chunks(model, held, lambda ids: model.decode(ids[:, ::unit].long(), speaker), fade=unit // 4):
        spool.write(block.tobytes())
    spool.truncate(4 * (samples or len(units) * unit))

    def blocks(gain: float = 1) -> Blocks:
        for offset in range(0, 4 * (samples or len(units) * unit), 4 * BLOCK):
            spool.seek(offset)
            yield np.frombuffer(spool.read(4 * BLOCK), np.float32)[None] * gain

    gain = 10 ** ((level - loudness(Sound(rate, 1, blocks))) / 20) if level > -200 else 0
    return Sound(rate, 1, lambda: blocks(gain))


def convert(model: Any, sound: Sound, speaker: int) -> Sound:
    """The same words in another voice, with the source's duration and loudness."""
    speech = sound.to(model.config.sample_rate, 1)
    require(speech.stats.samples, "it is shorter than one sample at the model's rate")
    return decode(model, encode(model, speech), speaker, speech.stats.samples, loudness(speech))


def speaker_index(speakers: Sequence[str], name: str | None) -> int:
    """A model with one speaker needs no name."""
    if name is None and len(speakers) == 1:
        return 0
    require(name in speakers, f"--speaker must be one of {', '.join(speakers)}" + (f", not {name!r}" if name else ""))
    return speakers.index(name)


def write_units(path: Path, units: np.ndarray) -> None:
    write_text(path, " ".join(map(str, units)) + "\n")


def read_units(path: Path, codes: int) -> np.ndarray:
    try:
        units = np.array(path.read_text("utf-8-sig").split(), np.int64)
    except (ValueError, OverflowError) as error:
        raise UserError(f"it is not a UTF-8 file of whole numbers between spaces ({error})") from None
    require(len(units), "it holds no units")
    require(units.min() >= 0 and units.max() < codes, f"this model's units lie between 0 and {codes - 1}")
    return units


def usage(sequences: Sequence[np.ndarray], codes: int, seconds: float) -> Scores:
    counts = np.bincount(np.concatenate(sequences))
    shares = counts[counts > 0] / counts.sum()
    bits = float(-(shares * np.log2(shares)).sum())
    return {"bitrate": float(counts.sum()) * bits / seconds, "perplexity": 2**bits, "code_usage": len(shares) / codes}
