"""Writes synthetic singing, from which an enhancer learns that held and high notes are a voice.

    python -m benchmarks.sung_set DATA FOLDER

DATA is the corpus. FOLDER/speakers gets its speakers' words, resynthesised with long vowels on a random melody, and
FOLDER/faster gets its real singers, played faster and so higher. Axes: N frames.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import scipy
import torch

from common.audio import Sound, open_sound, write
from common.data.folders import audio_files
from models.analysis import analyse, split_envelope
from models.synthesiser import Synthesiser, gate_by_voicing
from tasks.svc.features import extract_tracks, frame_phases

RATE = 44100
HOP = 512
POINTS = 128  # in a spectral envelope
FRAME_SECONDS = HOP / RATE
SPOKEN_SECONDS = 1.5  # how much of each speaker is sung


def melody(frames: int, rng: np.random.Generator) -> np.ndarray:
    """F0 (N,) in Hz: held notes in any register from bass to soprano, with glides, vibrato and a slight drift."""
    note_seconds = rng.uniform(0.4, 2.5)
    note_index = np.cumsum(rng.random(frames) < FRAME_SECONDS / note_seconds)
    notes = rng.normal(0, 3, note_index[-1] + 1).round()[note_index]
    glides = scipy.ndimage.gaussian_filter1d(notes, rng.uniform(2, 6), mode="nearest")
    cycles = rng.uniform(4.5, 7) * FRAME_SECONDS * np.arange(frames)
    vibrato = max(rng.uniform(-0.4, 0.9), 0) * np.sin(2 * np.pi * cycles)
    drift = scipy.ndimage.gaussian_filter1d(rng.normal(0, rng.uniform(0.1, 0.5), frames), 3)
    register = math.exp(rng.uniform(math.log(110), math.log(1000)))
    return register * 2 ** ((glides + vibrato + drift) / 12)


def sing(speech: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Resynthesises mono speech with its loud voiced frames held, on a random melody."""
    tracks = extract_tracks(Sound.of(speech, RATE), HOP)
    envelope, aperiodicity = analyse(speech, tracks["f0"], tracks["voicing"], RATE, HOP, POINTS)
    vowel_strength = (tracks["voicing"] >= 0.5) * tracks["loudness"] / tracks["loudness"].max()
    durations = 1 + rng.uniform(4, 16) * vowel_strength**2  # how many sung frames each spoken frame lasts
    starts = np.cumsum(durations)
    frames = int(starts[-1])

    def held(values: np.ndarray | torch.Tensor) -> torch.Tensor:
        curve = scipy.interpolate.make_interp_spline(starts - starts[0], np.asarray(values), k=1)
        return torch.tensor(curve(np.linspace(0, starts[-1] - starts[0], frames))).float()[None]

    noise_share = held(aperiodicity) * rng.uniform(0.05, 0.6)  # singing is less breathy than speech
    envelopes = gate_by_voicing(split_envelope(held(envelope), noise_share), held(tracks["voicing"]))
    f0 = melody(frames, rng)
    sources = [f0, frame_phases(f0, 0, FRAME_SECONDS), rng.standard_normal(frames * HOP)]
    parts = Synthesiser(RATE, HOP, POINTS).synthesise(envelopes, *(torch.tensor(x).float()[None] for x in sources))
    return parts[0].sum(0).numpy()


def main(data: Path, folder: Path) -> None:
    rng = np.random.default_rng(0)
    for speaker in sorted((data / "voices").iterdir())[::3]:
        speech = open_sound(audio_files(speaker)[0]).to(RATE, 1).read()[0]
        samples = round(SPOKEN_SECONDS * RATE)
        start = max(int(np.abs(speech).argmax()) - samples // 2, 0)
        sung = sing(speech[start : start + samples] * 0.1 / speech.std(), rng)
        write([folder / "speakers" / speaker.name / "sung.flac"], Sound.of(sung, RATE), "flac")

    for file in audio_files(data / "singers") + audio_files(data / "singing/train"):
        sound = open_sound(file)
        faster = Sound(round(sound.rate * rng.uniform(1.3, 2.1)), sound.channels, sound.blocks).to(RATE, 1)
        write([folder / "faster" / file.parent.name / f"{file.stem}.flac"], faster, "flac")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the corpus")
    parser.add_argument("folder", type=Path, help="where to write")
    main(**vars(parser.parse_args()))
