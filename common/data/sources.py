"""Finding the audio in a folder, a Hub dataset or `demo`, and grouping it into items. Nothing is decoded."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal

from .. import demo
from ..audio import Sound, open_sound
from ..errors import UserError, as_user_error, require, warn
from ..flags import DataArgs

if TYPE_CHECKING:
    import datasets
Layout = Literal["speech", "noise", "pairs", "songs"]
Split = Literal["train", "valid", "test"]
EXTENSIONS = {
    *(".wav", ".wave", ".rf64", ".w64", ".flac", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".wv", ".amr"),
    *(".mp3", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".wma", ".mp4", ".mov", ".mkv", ".mka", ".webm"),
}
SPLITS: dict[str, Split] = {"train": "train", "val": "valid", "dev": "valid", "test": "test"}
SPLIT_FOLDER = re.compile(r"(train|val|dev|test)(ing|id|idation)?(-(clean|other)(-\d+)?)?", re.IGNORECASE)
VOICEBANK_FOLDER = re.compile(r"(?:(?:clean|noisy)_)?(train|val|test)set_\w+")
ROLE = re.compile(r"(?<![a-z])(clean|noisy)(?![a-z])", re.IGNORECASE)


@dataclass
class Recording:
    """One audio file, or one cell of a table."""

    label: str  # for messages
    version: str  # changes when the content does
    file: Path | tuple["datasets.Dataset", str, int]

    def open(self) -> Sound:
        if isinstance(self.file, Path):
            return open_sound(self.file)
        table, column, row = self.file
        cell = table[row][column]
        require(cell, "the cell is empty")
        return open_sound(cell["bytes"] or Path(cell["path"]))


@dataclass
class Item:
    """What belongs together: one utterance, a clean and noisy pair, or the stems of a song."""

    name: str
    group: str  # the speaker or song
    parts: dict[str, Any]  # by role: a Recording, or a Clip once cached
    split: Split | None = None  # as the data set itself declares
    source: str = ""


def audio_files(folder: Path, extensions: set[str] = EXTENSIONS) -> list[Path]:
    """All audio below a folder. Links are followed, each real folder once; hidden names are left out."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = [] if real in seen else sorted(name for name in folders if not name.startswith("."))
        if real not in seen:
            paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
            found += [path for path in paths if path.suffix.lower() in extensions]
        seen.add(real)
    return found


def from_file(path: Path) -> Recording:
    status = path.stat() if path.exists() else path.lstat()  # a dangling link is reported when it is decoded
    return Recording(str(path), f"{path.absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}", path)


def place_speech(path: PurePosixPath, root: str) -> tuple[str, str, str]:
    """Each `place_` function gives a file's item name, group and role."""
    return str(path), path.parts[0] if len(path.parts) > 1 else root, "audio"


def place_pair(path: PurePosixPath, root: str) -> tuple[str, str, str]:
    roles = ROLE.findall(str(path.parent))
    folders = [folder for folder in path.parts[:-1] if not ROLE.search(folder)]
    # VoiceBank names its speaker in the file, as in p232_005.wav.
    speaker = folders[-1] if folders else path.stem.partition("_")[0]
    return "/".join([*folders, path.stem]), speaker, roles[-1].lower() if roles else "audio"


def place_stem(path: PurePosixPath, root: str) -> tuple[str, str, str]:
    song = str(path.parent) if len(path.parts) > 1 else root
    return song, song, path.stem.lower()


PLACES: dict[Layout, Callable[[PurePosixPath, str], tuple[str, str, str]]] = {
    "speech": place_speech,
    "noise": place_speech,
    "pairs": place_pair,
    "songs": place_stem,
}


def folder_items(source: Path, layout: Layout) -> list[Item]:
    root, files = (source, audio_files(source)) if source.is_dir() else (source.parent, [source])
    paths = [PurePosixPath(file.relative_to(root).as_posix()) for file in files]
    tops = {path.parts[0]: SPLIT_FOLDER.fullmatch(path.parts[0]) for path in paths}
    has_splits = any(match and match[1].lower() == "train" for match in tops.values())
    root_name = root.resolve().name
    items: dict[tuple[str, Split | None], Item] = {}
    for file, path in zip(files, paths, strict=True):
        match = next(filter(None, map(VOICEBANK_FOLDER.fullmatch, (root_name, *path.parts[:-1]))), None)
        if has_splits and tops[path.parts[0]]:
            match, path = tops[path.parts[0]], path.relative_to(path.parts[0])
        split = SPLITS[match[1].lower()] if match else None
        name, group, role = PLACES[layout](path, root_name)
        item = items.setdefault((name, split), Item(name, group, {}, split))
        if role in item.parts:
            raise UserError(f"{file} and {item.parts[role].label} are both {role} of {name}: remove one")
        item.parts[role] = from_file(file)
    return list(items.values())


def table_items(source: str, layout: Layout, args: DataArgs, split: Split) -> list[Item]:
    import datasets

    path = Path(source)
    # --dataset_config and --dataset_split describe --dataset, not the noise or the validation set.
    config, chosen = (args.dataset_config, args.dataset_split) if source in args.dataset else (None, None)
    require(split != "train" or "test" not in (chosen or ""), f"--dataset_split {chosen}: a test split is only scored")
    with as_user_error(f"{source} is neither a folder here nor a dataset that could be loaded"):
        files = {"path": "parquet", "data_files": source} if path.is_file() else {"path": source, "name": config}
        tables = datasets.load_dataset(**files)
        usual = {"train": [chosen or "train"], "valid": ["validation", "valid", "dev"], "test": [chosen or "test"]}
        names = [name for name in usual[split] if name in tables] or list(tables)
        require(len(names) == 1, f"it has the splits {', '.join(tables)}: choose one with --dataset_split")
        require(split == "test" or "test" not in names[0], "it has only a test split, which is only scored")
        require(split == "valid" or chosen in (None, names[0]), f"it has no split {chosen}, only {names[0]}")
    table = tables[names[0]]

    require(all("=" in pair for pair in args.columns), "--columns takes ROLE=COLUMN, such as clean=target")
    roles = dict(pair.split("=", 1) for pair in args.columns if layout != "noise")
    for column in roles.values():
        require(column in table.features, f"{source} has no column {column!r}, only {', '.join(table.features)}")
    speaker = roles.pop("speaker", next((c for c in ("speaker", "speaker_id") if c in table.features), None))
    roles = roles or {name: name for name, kind in table.features.items() if isinstance(kind, datasets.Audio)}
    if layout != "songs" and len(roles) == 1:
        roles = {"audio": roles.popitem()[1]}
    wanted = {"pairs": {"clean", "noisy"}, "songs": set(roles)}.get(layout, {"audio"})
    remedy = " ".join(f"{role}=COLUMN" for role in sorted(wanted)) or "SOURCE=COLUMN"
    require(wanted and wanted <= set(roles), f"{source} has {', '.join(table.features)}: give --columns {remedy}")

    speakers = list(table[speaker]) if speaker else [path.stem] * len(table)
    if speaker and isinstance(table.features[speaker], datasets.ClassLabel):
        speakers = table.features[speaker].int2str(speakers)
    for role in wanted:
        table = table.cast_column(roles[role], datasets.Audio(decode=False))
    items = []
    for row, group in enumerate(speakers):
        name, parts = f"{path.name}/{row}", {}
        for role in sorted(wanted):
            cell = f"{source} row {row}, {roles[role]}"
            parts[role] = Recording(cell, f"{cell} {table.cache_files[:1]}", (table, roles[role], row))
        items.append(Item(name, name if layout == "songs" else str(group), parts))
    return items


def find(sources: list[str], layout: Layout, args: DataArgs, split: Split) -> list[Item]:
    """The items of some sources. A source that declares splits gives only what is fit for `split`."""
    found = []
    for source in sources:
        path = demo.folder(layout, split) if source == "demo" else Path(source).expanduser()
        items = folder_items(path, layout) if path.exists() and path.suffix != ".parquet" else []
        if not items and (not path.is_dir() or any(path.glob("**/*.parquet"))):
            is_id = len(path.parts) == 2 and not path.parent.exists()
            require(path.exists() or is_id, f"{source} does not exist: give a folder, a Hub dataset id, or demo")
            items = table_items(source, layout, args, split)
        require(items, f"{source} holds no audio files")
        if split != "train" and any(item.split == split for item in items):
            items = [item for item in items if item.split == split]
        elif split != "test" and (tests := sum(item.split == "test" for item in items)):
            require(tests < len(items), f"{source} holds only a test split, which is never trained or validated on")
            warn(f"{source}: its test split ({tests} items) is left for score.py")
            items = [item for item in items if item.split != "test"]
        for item in items:
            item.source = source
        found += items
    return found


def require_roles(items: list[Item], roles: list[str], remedy: str) -> None:
    """Names what is missing from incomplete pairs or songs."""
    missing = defaultdict(list)
    for item in items:
        for role in set(roles) - set(item.parts):
            missing[role].append(item.name)
    gaps = [f"no {role} for {listing(names)}" for role, names in sorted(missing.items())]
    require(not gaps, f"{'; '.join(gaps)}: {remedy}")


def listing(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
