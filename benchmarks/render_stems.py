"""Renders four-stem training songs: sampled instruments from Debian's MIDI files, under the corpus' singing.

    apt-get install --no-install-recommends fluidsynth fluid-soundfont-gm openttd-openmsx planetblupi-music-midi
    python -m benchmarks.render_stems DATA FOLDER

The MIDI files are under the GPL, so keep the songs to training and tests. The singing is unrelated to the backing, as
it is after remix augmentation.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import mido
import numpy as np
import soundfile
import soxr

RATE = 44100
SKIPPED_SECONDS = 10  # at the start of each MIDI file
SECONDS = 40
SOUNDFONT = "/usr/share/sounds/sf2/FluidR3_GM.sf2"
PACKAGES = ["openttd-openmsx", "planetblupi-music-midi"]
DRUM_CHANNEL = 9  # as in General MIDI
BASS_PROGRAMS = range(32, 40)
ALL_SOUND_OFF = 120  # a MIDI controller's number


def keep_only(song: mido.MidiFile, stem: str) -> mido.MidiFile:
    """The start of a song, with only the notes of drums, bass or other."""
    stem_of_channel = ["other"] * 16
    track = mido.MidiTrack()
    seconds = 0.0
    since_last_kept = 0.0
    for message in song:
        seconds += message.time
        since_last_kept += message.time
        if seconds > SKIPPED_SECONDS + SECONDS:
            break
        if message.is_meta or not hasattr(message, "channel"):
            continue
        if message.type == "program_change":
            stem_of_channel[message.channel] = "bass" if message.program in BASS_PROGRAMS else "other"
        owner = "drums" if message.channel == DRUM_CHANNEL else stem_of_channel[message.channel]
        if message.type != "note_on" or message.velocity == 0 or owner == stem:
            track.append(message.copy(time=round(since_last_kept * 2000)))  # 1,000 ticks a beat, at 120 beats a minute
            since_last_kept = 0.0
    track.extend(mido.Message("control_change", channel=channel, control=ALL_SOUND_OFF) for channel in range(16))
    return mido.MidiFile(ticks_per_beat=1000, tracks=[track])


def render(song: mido.MidiFile) -> np.ndarray:
    """Plays a song with FluidSynth, to (samples, 2)."""
    with tempfile.TemporaryDirectory() as folder:
        song.save(f"{folder}/in.mid")
        command = ["fluidsynth", "-niq", "-O", "float", "-r", str(RATE), "-F", f"{folder}/out.wav"]
        subprocess.run([*command, SOUNDFONT, f"{folder}/in.mid"], check=True, capture_output=True)
        audio, _ = soundfile.read(f"{folder}/out.wav", start=SKIPPED_SECONDS * RATE, frames=SECONDS * RATE)
    return np.pad(audio, ((0, SECONDS * RATE - len(audio)), (0, 0)))


def sing(takes: list[Path], rng: np.random.Generator) -> np.ndarray:
    """Random takes at random speeds, one after another, as (samples, 2)."""
    phrases: list[np.ndarray] = []
    while sum(map(len, phrases)) < SECONDS * RATE:
        audio, rate = soundfile.read(takes[rng.integers(len(takes))])
        phrases.append(soxr.resample(audio / audio.std(), rate * rng.uniform(0.7, 1.2), RATE)[: 12 * RATE])
    return np.concatenate(phrases)[: SECONDS * RATE, None].repeat(2, 1)


def main(data: Path, folder: Path) -> None:
    rng = np.random.default_rng(0)
    takes = sorted((data / "singing/train").rglob("*.flac"))
    installed = subprocess.check_output(["dpkg", "-L", *PACKAGES], text=True).splitlines()
    for path in sorted(Path(line) for line in installed if line.endswith(".mid")):
        song = mido.MidiFile(path, clip=True)
        stems = {stem: render(keep_only(song, stem)) for stem in ("drums", "bass", "other")}
        stems["vocals"] = sing(takes, rng) * np.sum(list(stems.values()), axis=0).std() * 0.7
        mixture = np.sum(list(stems.values()), axis=0)
        gain = 0.9 / max(np.abs(audio).max() for audio in [*stems.values(), mixture])
        (folder / path.stem).mkdir(parents=True)
        for stem, audio in stems.items():
            soundfile.write(folder / path.stem / f"{stem}.flac", audio * gain, RATE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the corpus that docs/results.md describes")
    parser.add_argument("folder", type=Path, help="a new folder for the songs")
    main(**vars(parser.parse_args()))
