"""What a file's path says of it: its item, its speaker or song, its role and its split."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath

from .recordings import Layout, Split

# The words for each split, from the most strictly held out to the least.
SPLITS: dict[Split, str] = {
    "test": r"test(ing)?|eval(uation)?|(hold|held)[-_ ]?out",
    "valid": r"val(id(ation|ate)?)?|dev(el(opment)?)?",
    "train": r"train(ing)?",
}
_WORD = "|".join(SPLITS.values())
_QUALIFIER = r"[\W_\d]|set|split|data|wav|audio|file|clip|song|speaker|spk|s|clean|noisy|other|(un)?seen"
# A folder whose name says nothing but its split, such as test, eval_set, dev-clean or clean_trainset_28spk_wav.
SPLIT_FOLDER = re.compile(rf"([\W_\d]|clean|noisy|wav|audio|data)*({_WORD})({_QUALIFIER})*", re.IGNORECASE)
# A name that is a person's as well as a split's.
_FIRST_NAME = re.compile(r"[\W_\d]*(dev|val)([\W_\d]|wavs?|audio|songs)*", re.IGNORECASE)
# A folder of VoiceBank-DEMAND, such as clean_trainset_28spk_wav.
VOICEBANK_FOLDER = re.compile(r"(?:(?:clean|noisy)_)?(?:train|val|test)set_\w+")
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


@functools.cache
def named_split(name: str) -> Split | None:
    """The split for which a name has a whole word, if any: test_unseen is a test split, and latest is none."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    for split, word in SPLITS.items():
        if re.search(rf"(?<![a-z])({word})(s|set|data|split)?(?![a-z])", words):
            return split
    return None


def strictest_split(names: Iterable[str]) -> Split | None:
    """The split of audio that has all these names: the one that holds it out the most."""
    splits = set(map(named_split, names))
    return next((split for split in SPLITS if split in splits), None)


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


def _split_folders(siblings: set[str], may_be_content: set[str]) -> set[str]:
    """Which of the folders within one parent are splits. Beside a training split all are, whatever they are called."""
    named = {name for name in siblings if SPLIT_FOLDER.fullmatch(name) and named_split(name)}
    first_names = set(filter(_FIRST_NAME.fullmatch, named))
    certain = named - first_names - may_be_content
    is_all_splits = len(named) == len(siblings) > 1 and named != first_names
    return siblings if is_all_splits or "train" in map(named_split, certain) else certain


def find_splits(paths: Sequence[PurePosixPath], layout: Layout) -> list[tuple[PurePosixPath, tuple[str, ...]]]:
    """For each file, its path without the folders of splits, and the names of those folders, at any depth."""
    subfolders = defaultdict(set)
    may_be_content = defaultdict(set)  # a song may have any title, and a train is a kind of noise
    for path in paths:
        for depth, name in enumerate(path.parts[:-1]):
            subfolders[path.parts[:depth]].add(name)
            is_song = layout == "songs" and depth == len(path.parts) - 2 and not is_stem_file(path)
            if is_song or (layout == "noise" and name.lower() == "train"):
                may_be_content[path.parts[:depth]].add(name)
    splits = {parent: _split_folders(names, may_be_content[parent]) for parent, names in subfolders.items()}
    # Folders such as clean_trainset and noisy_trainset stay in the path, which needs their roles.
    with_roles = {parent for parent, names in splits.items() if any("noisy" in name.lower() for name in names)}

    found = []
    for path in paths:
        kept = []
        names = []
        for depth, name in enumerate(path.parts[:-1]):
            parent = path.parts[:depth]
            if name in splits[parent]:
                names.append(name)
            if name not in splits[parent] or (parent in with_roles and ROLE.search(name)):
                kept.append(name)
        found.append((PurePosixPath(*kept, path.name), tuple(names)))
    return found
