"""Listing a folder, and what each file's path says of it: its item, its speaker or song, its role and its split."""

import functools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath
from typing import Generic, Literal, TypeVar

from ..errors import UserError, listing, warn_in_main_process
from .cache import Recording

# How files form items: one file each (speech, noise), a clean and a noisy file (pairs), or a file per stem (songs).
Layout = Literal["speech", "noise", "pairs", "songs"]
Split = Literal["train", "valid", "test"]
_Part = TypeVar("_Part")

EXTENSIONS = {  # files with any other extension are not taken for audio
    *(".wav", ".wave", ".rf64", ".w64", ".flac", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".wv", ".amr"),
    *(".mp3", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".wma", ".mp4", ".mov", ".mkv", ".mka", ".webm"),
    *(".bwf", ".snd", ".voc", ".ape", ".tta", ".tak", ".mpc", ".dsf", ".dff", ".m4b", ".m4r", ".mp2", ".mpga", ".weba"),
    *(".ac3", ".eac3", ".dts", ".spx", ".gsm", ".awb", ".ra", ".3ga", ".3gp", ".3gpp", ".3g2", ".m4v", ".avi", ".flv"),
    *(".wmv", ".asf", ".ogv", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".vob", ".mxf"),
}
# The words for each split, from the most strictly held out to the least.
SPLITS: dict[Split, str] = {
    "test": r"test(ing)?|eval(uation)?|(hold|held)[-_ ]?out",
    "valid": r"val(id(ation|ate)?)?|dev(el(opment)?)?",
    "train": r"train(ing)?",
}
_WORD = "|".join(SPLITS.values())
_QUALIFIER = r"[\W_\d]|set|split|list|data|wav|audio|file|clip|song|speaker|spk|s|clean|noisy|other|(un)?seen"
# A folder whose name says nothing but its split, such as test, eval_set, dev-clean or clean_trainset_28spk_wav.
SPLIT_FOLDER = re.compile(rf"([\W_\d]|clean|noisy|wav|audio|data)*({_WORD})({_QUALIFIER})*", re.IGNORECASE)
# A name that is a person's as well as a split's.
_FIRST_NAME = re.compile(r"[\W_\d]*(dev|val)([\W_\d]|wavs?|audio|songs)*", re.IGNORECASE)
# A folder of VoiceBank-DEMAND, such as clean_trainset_28spk_wav.
_VOICEBANK_FOLDER = re.compile(r"(?:(?:clean|noisy)_)?(?:train|val|test)set_\w+")
# The word "clean" or "noisy" in a folder's name.
ROLE = re.compile(r"(?<![a-z])(clean|noisy)(?![a-z])", re.IGNORECASE)
# The tracks of a Native Instruments stem file, as MUSDB18 fills them.
_STEM_TRACKS = ("mixture", "drums", "bass", "other", "vocals")


@dataclass
class Item(Generic[_Part]):
    """Audio that belongs together: one utterance, a clean and noisy pair, or the stems of a song.

    `find` returns `Item[Recording]`, and caching turns that into `Item[Clip]`.
    """

    name: str  # a relative path, which identifies the item within one split of its source
    group: str  # the speaker or song, by which items are held out and balanced
    parts: dict[str, _Part]  # the audio by role: "audio", or "clean" and "noisy", or the name of each stem
    split: Split | None = None  # the split that the data set itself puts it in, if any
    source: str = ""  # the folder, file or Hub id that it came from, as the user gave it
    split_names: tuple[str, ...] = ()  # what its folders and its table call its split
    row: int | None = None  # its number, if it is one row of a table
    wrapper: str | None = None  # the top folder of its path, if that was passed over in naming its speaker
    is_labelled: bool = False  # a table's column names its speaker

    @property
    def is_song(self) -> bool:
        return self.parts.keys().isdisjoint(("audio", "clean", "noisy"))


@dataclass(kw_only=True)
class Row(Item[Recording]):
    """What one file, one line of metadata or one row of a table holds of an item."""

    key: Hashable  # the same in all the rows of an item
    path: PurePosixPath = field(default_factory=PurePosixPath)  # a file's path, without the folders of splits
    is_listed: bool = False  # a line of metadata names this file


def join_rows(rows: Iterable[Row]) -> list[Item[Recording]]:
    """Makes one item of the rows that share a key. It takes the splits of all of them, and any one's label."""
    items: dict[Hashable, Item[Recording]] = {}
    for row in rows:
        item = items.setdefault(row.key, row)
        if item is row:
            continue
        for role, recording in row.parts.items():
            if role in item.parts:
                raise UserError(f"{recording} and {item.parts[role]} are both {role} of {row.name}: remove one")
            item.parts[role] = recording
        item.split_names += row.split_names
        if row.is_labelled:
            item.group = row.group
    return list(items.values())


def normalise_name(name: str) -> str:
    """A name from a file system as a keyboard would give it.

    macOS stores accents as separate characters (NFD), and old archives have Latin-1 names, which are not valid UTF-8.
    """
    try:
        name.encode()
    except UnicodeEncodeError:
        name = os.fsencode(name).decode("latin-1")
    return unicodedata.normalize("NFC", name)


def all_files(folder: Path, skip: Callable[[Path], bool] = lambda folder: False) -> list[Path]:
    """Lists the files below a folder in a fixed order, without hidden names or the subfolders that `skip` accepts.

    Symbolic links are followed. A real folder is visited once, and again only under the name of another split: a link
    called test is what holds its target out.
    """

    def report(error: OSError) -> None:
        warn_in_main_process(f"the folder {error.filename} is left out, because it cannot be read ({error.strerror})")

    found = []
    visited = set()
    for parent, subfolders, names in os.walk(folder, onerror=report, followlinks=True):
        here = Path(parent)
        visit = (os.path.realpath(here), strictest_split(here.relative_to(folder).parts))
        if visit in visited:
            subfolders.clear()  # os.walk descends only into what is left in this list
            continue
        visited.add(visit)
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


def _is_written_by_run(folder: Path) -> bool:
    """Whether this is a training run's folder, or holds the audio that such a run has written."""
    runs = [folder, folder.parent] if folder.name in ("samples", "snapshots") else [folder]
    return any(os.path.isfile(run / "run.json") and os.path.isdir(run / "checkpoints") for run in runs)


@dataclass
class Folder:
    """The files of a source. Those of a Hub repository need not have been fetched yet."""

    root: Path
    name: str  # the speaker or song of the files that lie in no folder of their own
    audio: list[PurePosixPath]  # from the root, in a fixed order
    others: list[PurePosixPath]  # the files that are not taken for audio

    @classmethod
    def of(cls, root: Path, name: str, files: Iterable[str]) -> "Folder":
        folder = cls(root, name, [], [])
        for path in map(PurePosixPath, files):
            (folder.audio if path.suffix.lower() in EXTENSIONS else folder.others).append(path)
        return folder

    @classmethod
    def scan(cls, source: Path) -> "Folder":
        """Lists a folder. A single file is tried as audio, whatever it is called."""
        if not source.is_dir():
            return cls(source.parent, source.parent.resolve().name, [PurePosixPath(source.name)], [])
        depth = len(source.parts)
        files = ["/".join(file.parts[depth:]) for file in all_files(source, _is_written_by_run)]
        return cls.of(source, source.resolve().name, files)


def _is_stem_file(path: PurePosixPath) -> bool:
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
    for folders, is_stem_file in {(path.parts[:-1], _is_stem_file(path)) for path in paths}:
        for depth, name in enumerate(folders):
            subfolders[folders[:depth]].add(name)
            is_song = layout == "songs" and depth == len(folders) - 1 and not is_stem_file
            if is_song or (layout == "noise" and name.lower() == "train"):
                may_be_content[folders[:depth]].add(name)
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
        found.append((PurePosixPath(*kept, path.name) if names else path, tuple(names)))
    return found


def _count_wrappers(paths: Sequence[PurePosixPath]) -> int:
    """The number of folders, one within the other, that hold nothing but the level at which the folders branch.

    An archive unpacks into such wrappers. If the folders never branch, they are one speaker's, and the count is 0.
    """
    levels = zip(*(path.parts[:-1] for path in paths), strict=False)  # down to the first level that holds a file
    return next((depth for depth, names in enumerate(levels) if len(set(names)) > 1), 0)


def read_path(path: PurePosixPath, layout: Layout, root: str) -> tuple[str, str, str]:
    """The item name, group and role of a file. One outside any speaker's or song's folder belongs to `root`."""
    folders = path.parts[:-1]
    if layout == "songs":  # SONG/STEM.wav
        song = "/".join(folders) or root
        return song, song, normalise_name(path.stem.lower())
    if layout == "pairs":  # both files get one name, without the folder clean/ or noisy/ and the extension
        roles = ROLE.findall("/".join(folders))
        others = [folder for folder in folders if not ROLE.search(folder)]
        # VoiceBank has no speaker folders, and names the speaker in the file, as in p232_005.wav.
        speaker = others[-1] if others else path.stem.partition("_")[0]
        return "/".join([*others, path.stem]), speaker, roles[-1].lower() if roles else "audio"
    return str(path), folders[0] if folders else root, "audio"  # SPEAKER/.../FILE


def file_rows(folder: Folder, layout: Layout) -> list[Row]:
    """A row for each audio file, with what its path says of it."""
    placed = find_splits(folder.audio, layout)
    wrappers = 0 if layout == "songs" else _count_wrappers([path for path, _ in placed])
    own_split = (folder.name,) if _VOICEBANK_FOLDER.fullmatch(folder.name) else ()
    rows = []
    for file, (path, splits) in zip(folder.audio, placed, strict=True):
        name, group, role = read_path(path, layout, folder.name)
        if wrappers:
            _, group, _ = read_path(PurePosixPath(*path.parts[wrappers:]), layout, folder.name)
        if layout == "songs" and _is_stem_file(path):
            name = group = str(path.with_suffix("").with_suffix(""))
            parts = {stem: Recording.of(folder.root / file, track) for track, stem in enumerate(_STEM_TRACKS)}
        else:
            parts = {role: Recording.of(folder.root / file)}
        # The two files of a pair may differ in how they store accents, and in the name of their split's folder.
        key = (normalise_name(name), strictest_split(splits) or splits) if layout == "pairs" else (name, splits)
        wrapper = path.parts[0] if wrappers and layout == "speech" else None
        rows.append(Row(name, group, parts, split_names=own_split + splits, wrapper=wrapper, key=key, path=path))
    return rows
