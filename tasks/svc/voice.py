"""--voice: a base model sings in the voice of a short clip, with no training. Nothing of the clip is stored."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.audio import Sound, open_sound, windows
from common.data import Arrays, audio_files
from common.errors import as_user_error, require
from models.analysis import analyse
from models.features import ContentEncoder
from models.voices import HOP
from tasks.inference import device_of
from tasks.svc.augment import perturbed_content
from tasks.svc.features import extract_content, extract_tracks, median_f0, normalise

MIN_SECONDS = 5  # the least audio that all the clips together may have
MIN_VOICED_SECONDS = 2
MAX_VOICED_SECONDS = 60  # no more pieces are read after this much
PIECE_SECONDS = 10
SILENT_PEAK = 1e-4  # -80 dBFS, which is just above the dither of a 16-bit file


def voice_files(places: Any) -> list[Path]:
    """The audio files that --voice names, by one path or by a list of them."""
    files = []
    for place in places if isinstance(places, list | tuple) else [places]:
        with as_user_error("--voice takes the paths of files or folders"):
            path = Path(place).expanduser()
        require(path.exists(), f"--voice {path} does not exist")
        found = audio_files(path) if path.is_dir() else [path]
        require(found, f"--voice {path} holds no audio files")
        files += found
    return files


def _pieces(files: list[Path], rate: int) -> Iterator[np.ndarray]:
    """The normalised audio in pieces (samples,). Clips that are too short or silent are refused."""
    sounds = []
    seconds = 0.0
    for file in files:
        with as_user_error(f"--voice {file} cannot be read"):
            sounds.append(open_sound(file).to(rate, 1))
            seconds += sounds[-1].stats.samples / rate
    require(seconds >= MIN_SECONDS, f"--voice is too short, at {seconds:.2f} s: give {MIN_SECONDS} s, or better 20")
    audible = [sound for sound in sounds if sound.stats.peak > SILENT_PEAK]
    require(audible, "--voice is silent: give a recording of singing or speech")
    for sound in audible:
        normalised, _ = normalise(sound)
        for chunk, context in windows(normalised.blocks(), PIECE_SECONDS * rate, PIECE_SECONDS * rate, 1):
            yield chunk[0, context:]


def _analyse(files: list[Path], encoder: ContentEncoder, rate: int, points: int) -> Arrays:
    """The features (frames, ...) of those pieces that have a pitch, with one perturbed copy of their content."""
    rng = np.random.default_rng(0)
    pieces = []
    voiced_seconds = 0.0
    for wave in _pieces(files, rate):
        piece = extract_tracks(Sound.of(wave, rate), HOP)
        if voiced_frames := np.count_nonzero(piece["voicing"] >= 0.5):
            spectra = np.stack(analyse(wave, piece["f0"], piece["voicing"], rate, HOP, points))
            piece["envelope"], piece["aperiodicity"] = spectra
            piece["content"] = extract_content(wave, rate, HOP, encoder)
            piece["perturbed"] = perturbed_content(piece["voicing"], spectra, rate, HOP, encoder, rng)
            pieces.append(piece)
            voiced_seconds += voiced_frames * HOP / rate
        if voiced_seconds >= MAX_VOICED_SECONDS:
            break
    problem = f"--voice is unvoiced: only {voiced_seconds:.1f} s of it has a pitch"
    require(voiced_seconds >= MIN_VOICED_SECONDS, f"{problem}. Give singing or speech, not whispers or noise")
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def with_voice(base: Any, encoder: ContentEncoder, files: list[Path], name: str = "voice") -> Any:
    """A copy of a base model whose one singer, `name`, is the voice in `files`."""
    require(not base.config.singers, "--voice needs a base model, such as pretrained/svc: this one takes --speaker")
    versions = tuple((file.resolve(), file.stat().st_mtime_ns, file.stat().st_size) for file in files)
    return _fit(base, encoder, versions, name)


@lru_cache(maxsize=1)  # the Python API would otherwise fit again for each call
def _fit(base: Any, encoder: ContentEncoder, versions: tuple[tuple[Path, int, int], ...], name: str) -> Any:
    arrays = _analyse([file for file, *_ in versions], encoder, base.config.sample_rate, base.config.points)
    clip = {key: torch.from_numpy(array).to(device_of(base)) for key, array in arrays.items()}
    matching_set = clip["content"][:: len(clip["content"]) // base.config.kept_frames + 1]
    with torch.random.fork_rng([]):  # building a network draws its initial weights
        model = type(base)(replace(base.config, singers=(name,), kept_frames=len(matching_set)))
    model.load_state_dict(base.state_dict() | {key: model.state_dict()[key] for key in model.singer_axes()})
    model.to(device_of(base)).eval()
    model.voices.remember(0, matching_set, median_f0(arrays))
    model.fit_timbre(0, [(clip["envelope"], clip["loudness"])])

    frames = {key: clip[key].expand(2, -1) for key in ("loudness", "voicing")}
    frames["content"] = torch.stack([clip["content"], clip["perturbed"]])
    frames["singer"] = torch.tensor([0, 0], device=device_of(base))
    model.fit_head(frames, clip["envelope"], clip["aperiodicity"])
    return model
