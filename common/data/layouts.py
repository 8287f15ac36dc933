"""What a file's path says of it: its item, its speaker or song, its role and its split."""

import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from .recordings import Layout, Split

# The split meant by the word that either pattern below captures.
SPLITS: dict[str, Split] = {"train": "train", "val": "valid", "dev": "valid", "test": "test"}
# A folder that holds a split, such as train, validation or LibriSpeech's dev-clean.
SPLIT_FOLDER = re.compile(r"(train|val|dev|test)(ing|id|idation)?(-(clean|other)(-\d+)?)?", re.IGNORECASE)
# A folder of VoiceBank-DEMAND, such as clean_trainset_28spk_wav.
VOICEBANK_FOLDER = re.compile(r"(?:(?:clean|noisy)_)?(train|val|test)set_\w+")
# The word "clean" or "noisy" in a folder's name.
ROLE = re.compile(r"(?<![a-z])(clean|noisy)(?![a-z])", re.IGNORECASE)
# The tracks of a Native Instruments stem file, as MUSDB18 fills them.
STEM_TRACKS = ("mixture", "drums", "bass", "other", "vocals")


def place_speech(path: PurePosixPath, root: str) -> tuple[str, str, str]:
    """The item name, group and role of SPEAKER/.../FILE. A file outside any speaker's folder belongs to `root`."""
    speaker = path.parts[0] if len(path.parts) > 1 else root
    return str(path), speaker, "audio"


def place_pair(path: PurePosixPath, root: str) -> tuple[str, str, str]:
    """The item name, group and role of a file below a clean or a noisy folder.

    The name leaves out that folder and the extension, so that both files of a pair get the same one.
    """
    roles = ROLE.findall(str(path.parent))
    role = roles[-1].lower() if roles else "audio"
    other_folders = [folder for folder in path.parts[:-1] if not ROLE.search(folder)]
    name = "/".join([*other_folders, path.stem])
    # VoiceBank has no speaker folders, and names the speaker in the file, as in p232_005.wav.
    speaker = other_folders[-1] if other_folders else path.stem.partition("_")[0]
    return name, speaker, role


def place_stem(path: PurePosixPath, root: str) -> tuple[str, str, str]:
    """The item name, group and role of SONG/STEM.wav. A file outside any song's folder belongs to `root`."""
    song = str(path.parent) if len(path.parts) > 1 else root
    return song, song, path.stem.lower()


# For each layout, the function from a file's relative path and its source folder's name to its item, group and role.
PLACES: dict[Layout, Callable[[PurePosixPath, str], tuple[str, str, str]]] = {
    "speech": place_speech,
    "noise": place_speech,
    "pairs": place_pair,
    "songs": place_stem,
}


def is_stem_file(path: PurePosixPath) -> bool:
    return path.name.lower().endswith((".stem.mp4", ".stem.m4a"))


def named_split(name: str) -> Split | None:
    """The split that a folder of this name holds, if any."""
    match = SPLIT_FOLDER.fullmatch(name)
    return SPLITS[match[1].lower()] if match else None


def voicebank_split(folders: Sequence[str]) -> Split | None:
    """The split of the first of these folders that is named as in VoiceBank-DEMAND, if any."""
    for folder in folders:
        if match := VOICEBANK_FOLDER.fullmatch(folder):
            return SPLITS[match[1]]
    return None


def count_wrappers(paths: Sequence[PurePosixPath]) -> int:
    """The number of folders, one within the other, that hold nothing but the level at which the folders branch.

    An archive unpacks into such wrappers. If the folders never branch, they are one speaker's, and the count is 0.
    """
    for depth in itertools.count():
        if not paths or any(len(path.parts) == depth + 1 for path in paths):
            break
        if len({path.parts[depth] for path in paths}) > 1:
            return depth
    return 0


def find_split_folders(paths: Sequence[PurePosixPath]) -> tuple[int, dict[str, Split | None]]:
    """The depth of the folders that hold the splits, and the split of each. There may be none."""
    for depth in itertools.count():
        folders = {path.parts[depth] for path in paths if len(path.parts) > depth + 1}
        splits = {folder: split for folder in folders if (split := named_split(folder))}
        # Without a training folder beside it, a folder called "dev" or "test" is just a speaker or a song.
        if "train" in splits.values():
            return depth, dict(splits)
        if len(splits) == len(folders) > 1:  # as in LibriSpeech without its training set, where dev takes its place
            return depth, {folder: split if split == "test" else None for folder, split in splits.items()}
        if len(folders) != 1 or any(len(path.parts) == depth + 1 for path in paths):
            break
    return 0, {}
