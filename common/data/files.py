"""Listing the files below a folder, and telling audio from the rest."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath

from ..errors import listing, warn_in_main_process

EXTENSIONS = {  # files with any other extension are not taken for audio
    *(".wav", ".wave", ".rf64", ".w64", ".flac", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".wv", ".amr"),
    *(".mp3", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".wma", ".mp4", ".mov", ".mkv", ".mka", ".webm"),
    *(".bwf", ".snd", ".voc", ".ape", ".tta", ".tak", ".mpc", ".dsf", ".dff", ".m4b", ".m4r", ".mp2", ".mpga", ".weba"),
    *(".ac3", ".eac3", ".dts", ".spx", ".gsm", ".awb", ".ra", ".3ga", ".3gp", ".3gpp", ".3g2", ".m4v", ".avi", ".flv"),
    *(".wmv", ".asf", ".ogv", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".vob", ".mxf"),
}


def all_files(folder: Path, skip: Callable[[Path], bool] = lambda folder: False) -> list[Path]:
    """Lists the files below a folder in a fixed order, without hidden names or the subfolders that `skip` accepts.

    Symbolic links are followed, but each real folder is visited only once.
    """

    def report(error: OSError) -> None:
        warn_in_main_process(f"the folder {error.filename} is left out, because it cannot be read ({error.strerror})")

    found = []
    visited = set()
    for parent, subfolders, names in os.walk(folder, onerror=report, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            subfolders.clear()  # os.walk descends only into what is left in this list
            continue
        visited.add(real_path)
        here = Path(parent)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and not skip(here / name))
        found += [here / name for name in sorted(names) if not name.startswith(".")]
    return found


def audio_files(folder: Path, extensions: set[str] = EXTENSIONS) -> list[Path]:
    """Lists the audio files below a folder in a fixed order, without hidden files or folders."""
    return [path for path in all_files(folder) if path.suffix.lower() in extensions]


def report_other_files(source: str, others: Iterable[PurePath]) -> None:
    """Counts aloud, by extension, the files of a source that are not taken for audio."""
    counts = Counter(path.suffix.lower() or "without an extension" for path in others)
    if counts:
        kinds = listing([f"{count} {extension}" for extension, count in counts.most_common()], most=10)
        warn_in_main_process(f"{source}: {counts.total()} files are left out as not audio ({kinds})")
