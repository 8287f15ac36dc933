"""Writes a test set of damaged speech at 48 kHz, from the test folders of the corpus.

    python -m benchmarks.restoration_set DATA FOLDER

FOLDER/clean and FOLDER/noisy get CONDITION_N.wav: four clips of 10 s in each of twelve conditions.
The clean file of a room is the dry speech.
"""

import argparse
import io
from pathlib import Path

import av
import numpy as np
import scipy
import soundfile
import soxr

RATE = 48000
SAMPLES = 10 * RATE
ROOMS = [
    "air_binaural_office_1_0_1",
    "openair_DomesticLivingRoom",
    "air_binaural_office_1_1_2",
    "air_phone_office_hfrp_1",
]


def read(file: Path | io.BytesIO) -> np.ndarray:
    audio, rate = soundfile.read(file, dtype="float32", always_2d=True)
    return (audio if rate == RATE else soxr.resample(audio, rate, RATE)).mean(1)


def mix(speech: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    noise = np.resize(noise, SAMPLES)
    return speech + noise / noise.std() * speech.std() * 10 ** (-snr_db / 20)


def reverberate(speech: np.ndarray, response: np.ndarray) -> np.ndarray:
    direct_sound = np.abs(response).argmax()
    wet = scipy.signal.fftconvolve(speech, response)[direct_sound : direct_sound + SAMPLES]
    return wet / wet.std() * speech.std()


def through_opus(speech: np.ndarray) -> np.ndarray:
    """Encodes and decodes at 12 kbit/s."""
    encoded = io.BytesIO()
    with av.open(encoded, "w", format="ogg") as file:
        stream = file.add_stream("libopus", rate=RATE, layout="mono", options={"application": "voip", "b": "12000"})
        frame = av.AudioFrame.from_ndarray(speech[None].astype(np.float32), format="flt", layout="mono")
        frame.sample_rate = RATE
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return np.resize(read(io.BytesIO(encoded.getvalue())), SAMPLES)


def through_telephone(speech: np.ndarray) -> np.ndarray:
    """Band-passes, and encodes and decodes as G.711 mu-law."""
    band_pass = scipy.signal.butter(4, [300, 3400], "band", fs=RATE, output="sos")
    narrow = soxr.resample(scipy.signal.sosfiltfilt(band_pass, speech), RATE, 8000)
    encoded = io.BytesIO()
    soundfile.write(encoded, narrow, 8000, "ULAW", format="WAV")
    return read(io.BytesIO(encoded.getvalue()))


def conditions(speech: np.ndarray, data: Path, number: int) -> dict[str, np.ndarray]:
    """The damaged versions of the clip with this number, from 0 to 3."""

    def ambience(name: str) -> np.ndarray:
        files = sorted((data / "ambience/test").rglob(f"*{name}*"))
        return np.roll(read(files[number % len(files)]), -number * 3 * RATE)

    rng = np.random.default_rng(number)
    mains_phase = 2 * np.pi * (50, 60)[number % 2] * np.arange(SAMPLES) / RATE
    hum = np.sum([np.sin(harmonic * mains_phase + rng.uniform(0, 7)) / harmonic for harmonic in range(1, 31)], axis=0)
    music = np.sum([read(data / f"music/test/Lithium/{stem}.flac") for stem in ("drums", "bass", "other")], axis=0)
    room = read(data / f"rooms/test/{ROOMS[number]}.flac")
    return {
        "clean": speech,
        "hiss": mix(speech, rng.standard_normal(SAMPLES), 15),
        "hum": mix(speech, hum, 15),
        "street": mix(speech, ambience(("city", "train")[number % 2]), 5),
        "crowd": mix(speech, ambience("crowd"), 5),
        "water": mix(speech, ambience("stream"), 5),
        "clatter": mix(speech, ambience(("ceramic", "fireplace", "walk", "fireplace")[number]), 5),
        "music": mix(speech, music[(5 + 11 * number) * RATE :], 10),
        "room": mix(reverberate(speech, room), ambience("compressor"), 20),
        "clipped": speech.clip(*np.quantile(speech, [0.03, 0.97])),
        "opus": through_opus(mix(speech, ambience("city"), 15)),
        "phone": through_telephone(mix(speech, ambience("city"), 15)),
    }


def main(data: Path, folder: Path) -> None:
    files = sorted(path for path in (data / "speech48k/test").rglob("*") if path.suffix in (".wav", ".flac"))
    utterances = [0.05 * audio / audio.std() for audio in map(read, files)]
    for role in ("clean", "noisy"):
        (folder / role).mkdir(parents=True)
    for number in range(4):
        speech = np.resize(np.concatenate(utterances[number::4]), SAMPLES)
        for name, damaged in conditions(speech, data, number).items():
            soundfile.write(folder / "clean" / f"{name}_{number}.wav", speech, RATE, "FLOAT")
            soundfile.write(folder / "noisy" / f"{name}_{number}.wav", damaged, RATE, "FLOAT")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the corpus that docs/results.md describes")
    parser.add_argument("folder", type=Path, help="a new folder for the set")
    main(**vars(parser.parse_args()))
