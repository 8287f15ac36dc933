"""Makes synthetic training songs for the separator, with many speakers as their vocals. See docs/results.md.

    python -m benchmarks.voice_songs SONGS VOICES OUT [--degrade]

SONGS holds a folder of stems for each song. Every other song gets new vocals from the speech in VOICES, slowed down and
raised in pitch towards singing. The rest keep theirs.
"""

import argparse
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import Tensor
from torch.utils.data import default_collate

from common.audio import SILENCE_RMS, open_sound
from common.data.sources import audio_files
from common.degrade.effects import Clipping, Effect, Room, Segment, TransformCodec
from common.errors import plain_errors, require
from tasks.separate.augment import repitch

RATE = 44100
ROOM = Room(share=0.6, responses=[])
DISTORTION = Clipping(share=0.4, limits=(0.03, 0.5))
CODEC = TransformCodec(share=0.2)


def read(path: Path, channels: int) -> Tensor:
    return torch.from_numpy(open_sound(path).to(RATE, channels).read())


def sing(voices: list[Path], samples: int, rng: np.random.Generator) -> Tensor:
    """Random speakers one after another, (2, samples), each at unit RMS."""
    vocals = torch.zeros(1, 0)
    while vocals.shape[1] < samples:
        speech = read(voices[rng.integers(len(voices))], 1)
        tempo = rng.uniform(0.35, 0.9)
        phrase = repitch(speech, semitones=rng.uniform(0, 7), tempo=tempo, samples=int(speech.shape[1] / tempo))
        vocals = torch.cat([vocals, phrase / phrase.std().clamp(min=SILENCE_RMS)], 1)
    return vocals[:, :samples].expand(2, -1)


def apply(effect: Effect, channels: Tensor, segment: Segment, rng: np.random.Generator) -> Tensor:
    """Applies an effect with the probability `effect.share`, and with other parameters in each channel."""
    if rng.random() >= effect.share:
        return channels
    params = default_collate([effect.draw(segment, rng) for _ in channels])
    degraded, _ = effect.apply(channels, channels, params, segment)
    return degraded


def degrade(name: str, stem: Tensor, rng: np.random.Generator) -> Tensor:
    """Makes a stem sound less dry and clean: distorted instruments, a room for all but the bass, and a codec."""
    segment = Segment(stem.shape[1], RATE)
    if name in ("bass", "other"):
        stem = apply(DISTORTION, stem, segment, rng)
    if name != "bass":
        spectrum = apply(ROOM, torch.fft.rfft(stem), segment, rng)
        stem = torch.fft.irfft(spectrum, segment.samples)
    return apply(CODEC, stem, segment, rng)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("songs", type=Path, help="a folder of songs, each a folder of stems, one of them named vocals")
    parser.add_argument("voices", type=Path, help="a folder of speech")
    parser.add_argument("out", type=Path, help="folder to write the new songs into")
    parser.add_argument("--degrade", action="store_true", help="also give stems distortion, rooms and a codec")
    args = parser.parse_args(words)

    voices = audio_files(args.voices)
    songs = sorted({path.parent for path in audio_files(args.songs) if path.stem == "vocals"})
    require(voices, f"{args.voices} holds no audio files")
    require(songs, f"{args.songs} holds no song with a stem named vocals")
    require(not args.out.exists(), f"{args.out} exists already: name a new folder")
    for index, song in enumerate(songs):
        rng = np.random.default_rng(index)
        folder = args.out / song.relative_to(args.songs)
        folder.mkdir(parents=True, exist_ok=True)
        for path in audio_files(song):
            if path.stem == "mixture":  # it would no longer be the sum of the stems
                continue
            stem = read(path, 2)
            level = stem.std()
            if path.stem == "vocals" and index % 2 == 0:
                stem = sing(voices, stem.shape[1], np.random.default_rng([index, 1]))
            if args.degrade and level > 0:
                stem = degrade(path.stem, stem, rng)
            stem = stem * level / stem.std().clamp(min=SILENCE_RMS)
            soundfile.write(folder / f"{path.stem}.wav", stem.T.numpy(), RATE, "FLOAT")


if __name__ == "__main__":
    with plain_errors():
        main()
