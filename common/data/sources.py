"""Finding the audio in a folder, a Hub dataset or `demo`, and grouping it into items. Nothing is decoded."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from .. import demo
from ..audio import Sound, open_sound
from ..errors import UserError, as_user_error, require, warn
from ..flags import DataArgs

if TYPE_CHECKING:
    import datasets
# How files form items: one file each (speech, noise), a clean and a noisy file (pairs), or a file per stem (songs).
Layout = Literal["speech", "noise", "pairs", "songs"]
Split = Literal["train", "valid", "test"]
EXTENSIONS = {  # files with any other extension are not taken for audio
    *(".wav", ".wave", ".rf64", ".w64", ".flac", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".wv", ".amr"),
    *(".mp3", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".wma", ".mp4", ".mov", ".mkv", ".mka", ".webm"),
}
# The split meant by the word that either pattern below captures.
SPLITS: dict[str, Split] = {"train": "train", "val": "valid", "dev": "valid", "test": "test"}
# A top-level folder that holds a split, such as train, validation or LibriSpeech's dev-clean.
SPLIT_FOLDER = re.compile(r"(train|val|dev|test)(ing|id|idation)?(-(clean|other)(-\d+)?)?", re.IGNORECASE)
# A folder of VoiceBank-DEMAND, such as clean_trainset_28spk_wav.
VOICEBANK_FOLDER = re.compile(r"(?:(?:clean|noisy)_)?(train|val|test)set_\w+")
# The word "clean" or "noisy" in a folder's name.
ROLE = re.compile(r"(?<![a-z])(clean|noisy)(?![a-z])", re.IGNORECASE)
_FILE_COLUMNS = ("file", "file_name", "path")  # the columns in which a table may name each row's file
_MAX_NAME_BYTES = 200  # per path component; file systems allow 255, and output files add suffixes
_Part = TypeVar("_Part")


@dataclass
class Recording:
    """One audio file, or one audio cell of a table, not yet decoded."""

    label: str  # names it in messages
    version: str  # its cache key, which changes when the content does
    file: Path | tuple["datasets.Dataset", str, int]  # a path, or a table with a column and a row

    def __str__(self) -> str:
        return self.label

    def __hash__(self) -> int:
        return hash(self.label)

    def open(self) -> Sound:
        """Opens the audio for streaming. Raises `UserError` if it is missing or damaged."""
        if isinstance(self.file, Path):
            return open_sound(self.file)
        table, column, row = self.file
        cell = table[row][column]
        require(cell, "the cell is empty")
        return open_sound(cell["bytes"] or Path(cell["path"]))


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


# Folders


def audio_files(folder: Path, extensions: set[str] = EXTENSIONS) -> list[Path]:
    """Lists the audio files below a folder in a fixed order, without hidden files or folders.

    Symbolic links are followed, but each real folder is visited only once.
    """
    found = []
    visited = set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            subfolders.clear()  # os.walk descends only into what is left in this list
            continue
        visited.add(real_path)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in sorted(names):
            path = Path(parent, name)
            if not name.startswith(".") and path.suffix.lower() in extensions:
                found.append(path)
    return found


def from_file(path: Path) -> Recording:
    """A recording whose cache key is the file's path, size and timestamps."""
    status = path.stat() if path.exists() else path.lstat()  # a dangling link is reported when it is decoded
    version = f"{path.absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return Recording(str(path), version, path)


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


def _top_folder_split(path: PurePosixPath) -> Split | None:
    """The split that the first component of a relative path names, if any."""
    match = SPLIT_FOLDER.fullmatch(path.parts[0])
    return SPLITS[match[1].lower()] if match else None


def _voicebank_split(folders: Sequence[str]) -> Split | None:
    """The split of the first of these folders that is named as in VoiceBank-DEMAND, if any."""
    for folder in folders:
        if match := VOICEBANK_FOLDER.fullmatch(folder):
            return SPLITS[match[1]]
    return None


def folder_items(source: Path, layout: Layout) -> list[Item[Recording]]:
    """Groups the audio files below a folder into items, with the splits that it declares. One file is one item."""
    if source.is_dir():
        root = source
        files = audio_files(source)
    else:
        root = source.parent
        files = [source]
    root_name = root.resolve().name
    paths = [PurePosixPath(file.relative_to(root).as_posix()) for file in files]
    # Without a training folder beside it, a folder called "dev" or "test" is just a speaker or a song.
    has_split_folders = any(_top_folder_split(path) == "train" for path in paths)

    items: dict[tuple[str, Split | None], Item[Recording]] = {}
    for file, path in zip(files, paths, strict=True):
        split = _top_folder_split(path) if has_split_folders else None
        if split:
            path = path.relative_to(path.parts[0])
        else:
            split = _voicebank_split([root_name, *path.parts[:-1]])
        name, group, role = PLACES[layout](path, root_name)
        item = items.setdefault((name, split), Item(name, group, {}, split))
        if role in item.parts:
            raise UserError(f"{file} and {item.parts[role].label} are both {role} of {name}: remove one")
        item.parts[role] = from_file(file)
    return list(items.values())


# Tables: Hub datasets and parquet files. `datasets` is slow to import, so each function imports it when called.


def _load_table(source: str, args: DataArgs, split: Split) -> "datasets.Dataset":
    """Loads the split of a table that suits `split`, or else its only one. A test split is never used in training."""
    import datasets

    # --dataset_config and --dataset_split describe --dataset, not the noise or the validation set.
    config = args.dataset_config if source in args.dataset else None
    requested = args.dataset_split if source in args.dataset else None
    if split == "train" and requested:
        require("test" not in requested, f"--dataset_split {requested}: a test split is only scored")
    preferred = ["validation", "valid", "dev"] if split == "valid" else [requested or split]

    with as_user_error(f"{source} is neither a folder here nor a dataset that could be loaded"):
        if Path(source).is_file():
            tables = datasets.load_dataset("parquet", data_files=source)
        else:
            tables = datasets.load_dataset(source, name=config)
        matches = [name for name in preferred if name in tables] or list(tables)
        require(len(matches) == 1, f"it has the splits {', '.join(tables)}: choose one with --dataset_split")
        name = matches[0]
        require(split == "test" or "test" not in name, "it has only a test split, which is only scored")
        require(split == "valid" or requested in (None, name), f"it has no split {requested}, only {name}")
    return tables[name]


def _choose_columns(
    table: "datasets.Dataset", source: str, layout: Layout, args: DataArgs
) -> tuple[dict[str, str], str | None]:
    """Returns the audio column for each role, sorted by role, and the speaker column if there is one.

    --columns chooses them, except for noise. By default each audio column has the role of its own name.
    """
    import datasets

    available = ", ".join(table.features)
    require(all("=" in pair for pair in args.columns), "--columns takes ROLE=COLUMN, such as clean=target")
    columns = {}
    if layout != "noise":
        columns = dict(pair.split("=", 1) for pair in args.columns)
    for column in columns.values():
        require(column in table.features, f"{source} has no column {column!r}, only {available}")

    default_speaker_column = next((name for name in ("speaker", "speaker_id") if name in table.features), None)
    speaker_column = columns.pop("speaker", default_speaker_column)
    if not columns:
        columns = {name: name for name, feature in table.features.items() if isinstance(feature, datasets.Audio)}
    if layout != "songs" and len(columns) == 1:
        (only_column,) = columns.values()
        columns = {"audio": only_column}

    if layout == "songs":
        roles = sorted(columns)
    elif layout == "pairs":
        roles = ["clean", "noisy"]
    else:
        roles = ["audio"]
    remedy = " ".join(f"{role}=COLUMN" for role in roles) or "SOURCE=COLUMN"
    require(roles and set(roles) <= set(columns), f"{source} has {available}: give --columns {remedy}")
    return {role: columns[role] for role in roles}, speaker_column


def _row_groups(table: "datasets.Dataset", source: str, layout: Layout, speaker_column: str | None) -> list[str]:
    """The group of each row. Every song is its own group, and a table without a speaker column has one speaker."""
    import datasets

    if layout == "songs":
        return [f"{Path(source).name}/{row}" for row in range(len(table))]
    if not speaker_column:
        return [Path(source).stem] * len(table)
    speakers = list(table[speaker_column])
    feature = table.features[speaker_column]
    if isinstance(feature, datasets.ClassLabel):
        speakers = feature.int2str(speakers)
    return [str(speaker) for speaker in speakers]


def _safe_name(value: str | int | None) -> str | None:
    """Turns an id or a path from a table into a relative path that stays inside an output folder, or into None.

    Only the last component is kept of an absolute path, a URL, or a path that contains "..".
    """
    if value is None:
        return None
    text = str(value).partition("::")[0]  # `datasets` writes a file in an archive as zip://FILE::ARCHIVE
    path = PureWindowsPath(text)  # splits at both kinds of slash, and knows drive letters
    parts = path.parts
    if path.anchor or "://" in text or ".." in parts:
        parts = (path.name,)
    for part in parts:
        is_valid = part.strip(". ") and part.isprintable() and not PureWindowsPath(part).drive
        if not is_valid or len(part.encode()) > _MAX_NAME_BYTES:
            return None
    return "/".join(parts) or None


def _name_from_file(file: str | int | None, layout: Layout, roles: Sequence[str]) -> str | None:
    """Names a row after its file, as that file would be named in a folder. Returns None if it gives no name."""
    name = _safe_name(file)
    if name is None:
        return None
    path = PurePosixPath(name)
    if layout in ("speech", "noise") or path.suffix.lower() not in EXTENSIONS:
        return name
    if path.stem.lower() in (*roles, "mixture"):  # as in SONG/vocals.wav, where the folder names the item
        return _safe_name(str(path.parent))
    if layout == "pairs":
        name, _, _ = place_pair(path, "")
        return _safe_name(name)
    return _safe_name(str(path.with_suffix("")))


def _text_column(table: "datasets.Dataset", column: str) -> list[str | int | None]:
    """The values in a column of strings or integers. Any other column, or a missing one, gives None for each row."""
    dtype = getattr(table.features.get(column), "dtype", "")
    if dtype in ("string", "large_string") or dtype.startswith(("int", "uint")):
        return table.data.column(column).to_pylist()
    return [None] * len(table)


def _audio_paths(table: "datasets.Dataset", column: str) -> list[str | None]:
    """The path that each cell of an audio column records, read without loading the audio."""
    cells = table.data.column(column)
    return cells.flatten()[cells.type.get_field_index("path")].to_pylist()


def _row_names(table: "datasets.Dataset", source: str, layout: Layout, columns: dict[str, str]) -> list[str]:
    """Gives each row a unique name that is safe to use as a relative output path.

    Names come from the `id` column, else a file column, else the paths in an audio column: the first of these that
    names every row, or failing that the most rows. A row whose name is missing or shared is called SOURCE/ROW.
    """
    roles = list(columns)
    file_lists: list[Sequence[str | int | None]] = [_text_column(table, column) for column in _FILE_COLUMNS]
    file_lists += [_audio_paths(table, column) for column in columns.values()]
    candidates = [[_safe_name(value) for value in _text_column(table, "id")]]
    for files in file_lists:
        candidates.append([_name_from_file(file, layout, roles) for file in files])

    prefix = _safe_name(Path(source).name) or "table"  # the source may be "." or ".."
    fallbacks = [f"{prefix}/{row}" for row in range(len(table))]
    best: dict[int, str] = {}
    for names in candidates:
        # Some file systems ignore case, so names that differ only in case count as shared.
        counts = Counter(name.casefold() for name in [*names, *fallbacks] if name)
        unique = {row: name for row, name in enumerate(names) if name and counts[name.casefold()] == 1}
        if len(unique) > len(best):
            best = unique
    return [best.get(row, fallback) for row, fallback in enumerate(fallbacks)]


def table_items(source: str, layout: Layout, args: DataArgs, split: Split) -> list[Item[Recording]]:
    """Makes an item of each row of a Hub dataset or a parquet file, named by the row's id or file if it has one."""
    import datasets

    table = _load_table(source, args, split)
    columns, speaker_column = _choose_columns(table, source, layout, args)
    groups = _row_groups(table, source, layout, speaker_column)
    for column in columns.values():
        table = table.cast_column(column, datasets.Audio(decode=False))  # `Recording.open` does the decoding
    names = _row_names(table, source, layout, columns)

    table_version = table.cache_files[:1]  # the path of the `datasets` cache, which changes with the table
    items = []
    for row, (name, group) in enumerate(zip(names, groups, strict=True)):
        parts = {}
        for role, column in columns.items():
            label = f"{source} row {row}, {column}"
            parts[role] = Recording(label, f"{label} {table_version}", (table, column, row))
        items.append(Item(name, group, parts))
    return items


# Any source


def _source_items(source: str, layout: Layout, args: DataArgs, split: Split) -> list[Item[Recording]]:
    """Reads a source as audio files if it has any, and otherwise as a table."""
    path = demo.folder(layout, split) if source == "demo" else Path(source).expanduser()
    if path.exists() and path.suffix != ".parquet":
        items = folder_items(path, layout)
        if items:
            return items
    if path.is_dir() and not any(path.glob("**/*.parquet")):
        return []
    looks_like_hub_id = len(path.parts) == 2 and not path.parent.exists()
    require(path.exists() or looks_like_hub_id, f"{source} does not exist: give a folder, a Hub dataset id, or demo")
    return table_items(source, layout, args, split)


def _select_split(items: list[Item[Recording]], source: str, split: Split) -> list[Item[Recording]]:
    """Keeps the items of one source that may be used for `split`.

    Validation and testing take the split that the source declares for them, if it does. Training keeps the declared
    validation items too, for `load` to set apart. Only testing ever gets test items.
    """
    declared = [item for item in items if item.split == split]
    if split != "train" and declared:
        return declared
    not_test = [item for item in items if item.split != "test"]
    require(not_test, f"{source} holds only a test split, which is never trained or validated on")
    if len(not_test) < len(items):
        warn(f"{source}: its test split ({len(items) - len(not_test)} items) is left for score.py")
    return not_test


def find(sources: list[str], layout: Layout, args: DataArgs, split: Split) -> list[Item[Recording]]:
    """Lists the items in folders, files, Hub datasets or `demo`. A source with splits gives only what suits `split`."""
    found = []
    for source in sources:
        items = _source_items(source, layout, args, split)
        require(items, f"{source} holds no audio files")
        for item in _select_split(items, source, split):
            item.source = source
            found.append(item)
    return found


def require_roles(items: list[Item], roles: list[str], remedy: str) -> None:
    """Raises `UserError` if any pair or song lacks one of `roles`. The message names them, and ends with `remedy`."""
    names_by_missing_role = defaultdict(list)
    for item in items:
        for role in set(roles) - set(item.parts):
            names_by_missing_role[role].append(item.name)
    problems = [f"no {role} for {listing(names)}" for role, names in sorted(names_by_missing_role.items())]
    require(not problems, f"{'; '.join(problems)}: {remedy}")


def listing(names: Sequence[str], most: int = 5) -> str:
    """Joins the first few names for a message, as in "a, b and 3 more"."""
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text
