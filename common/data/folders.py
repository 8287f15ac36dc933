"""Grouping the audio files of a folder, or of a Hub repository, into items."""

import os
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from ..errors import UserError, listing, require, warn_in_main_process
from .files import EXTENSIONS, all_files, report_other_files
from .layouts import PLACES, STEM_TRACKS, VOICEBANK_FOLDER, count_wrappers, find_splits, is_stem_file, strictest_split
from .recordings import Item, Layout, Recording, from_file, normalise_name
from .request import Request
from .tables import TABLE_FORMATS, WORKBOOKS, read_metadata


@dataclass
class Folder:
    """The files of a source. Those of a Hub repository need not have been fetched yet."""

    root: Path
    name: str  # the speaker or song of the files that lie in no folder of their own
    paths: list[PurePosixPath]  # from the root, in a fixed order

    @classmethod
    def scan(cls, source: Path) -> "Folder":
        """Lists a folder, or takes one file. What training runs have written within it is not data."""
        if not source.is_dir():
            return cls(source.parent, source.parent.resolve().name, [PurePosixPath(source.name)])

        def is_run(folder: Path) -> bool:
            return (folder / "run.json").is_file() and (folder / "checkpoints").is_dir()

        def is_written_by_run(folder: Path) -> bool:
            try:
                return is_run(folder) or (folder.name in ("samples", "snapshots") and is_run(folder.parent))
            except PermissionError:  # `all_files` reports the folder
                return False

        depth = len(source.parts)
        paths = [PurePosixPath("/".join(file.parts[depth:])) for file in all_files(source, is_written_by_run)]
        return cls(source, source.resolve().name, paths)

    def tables(self) -> list[PurePosixPath]:
        """The metadata files. A workbook counts only where it has not been saved in another format."""
        found = [
            path for path in self.paths if path.stem.lower() == "metadata" and path.suffix.lower() in TABLE_FORMATS
        ]
        saved = {path.parent for path in found if path.suffix.lower() not in WORKBOOKS}
        return [path for path in found if path.suffix.lower() not in WORKBOOKS or path.parent not in saved]


@dataclass
class _File:
    path: PurePosixPath  # from the root
    inner_path: PurePosixPath  # the same without the folders of splits
    split_names: tuple[str, ...]
    speaker: str | None = None  # from a metadata file, in place of what the path says
    is_omitted: bool = False  # a metadata file gives the speakers or splits of its neighbours, but not its own


def _apply_metadata(folder: Folder, files: list[_File], layout: Layout, request: Request) -> list[dict[str, _File]]:
    """Gives the files the speakers and splits of their rows, in place. Returns each row's files by role."""
    by_path = {normalise_name(os.path.abspath(folder.root / file.path)): file for file in files}
    is_one_folder = len({file.inner_path.parent for file in files}) == 1
    rows = []
    described = set()
    for table in folder.tables():
        title = folder.root / table
        columns, labels = read_metadata(title, request, is_one_folder)
        if not columns:
            warn_in_main_process(f"{title} is taken for transcripts, so the folders name the speakers and splits")
            continue
        missing = []
        found = []
        for index, cells in enumerate(zip(*columns.values(), strict=True)):
            names = {role: cell.replace("\\", "/") for role, cell in zip(columns, cells, strict=True) if cell}
            paths = {role: normalise_name(os.path.abspath(title.parent / name)) for role, name in names.items()}
            missing += [names[role] for role, path in paths.items() if path not in by_path]
            row = {role: by_path[path] for role, path in paths.items() if path in by_path}
            speaker = labels["speaker"][index]
            split = labels["split"][index]
            for file in row.values():
                described.add(file.path)
                file.speaker = speaker or file.speaker
                if split:  # it settles a folder whose name is unknown
                    file.split_names = (*(name for name in file.split_names if strictest_split([name])), split)
            if row and len(row) == len(paths):
                found.append({role: replace(file, speaker=speaker) for role, file in row.items()})
        rows += found

        if any(labels["split"]) or (layout == "speech" and any(labels["speaker"])):
            require(
                found, f"{title} names no file that exists, such as {listing(missing, 1)}: give paths from its folder"
            )
            for file in files:
                file.is_omitted |= table.parent in file.path.parents
        if missing:
            warn_in_main_process(
                f"{folder.root} lacks {len(missing)} files that its metadata names: {listing(missing)}"
            )
    has_sets = layout in ("pairs", "songs") and any(len(row) > 1 for row in rows)
    for file in files:
        file.is_omitted = (file.is_omitted or has_sets) and file.path not in described
    return rows if has_sets else []


def _item_from_row(folder: Folder, files: dict[str, _File]) -> Item[Recording]:
    """The pair or song of a row that names several files. It is named after its input."""
    file = files.get("noisy") or files.get("mixture") or next(iter(files.values()))
    is_named_by_folder = file.path.stem.lower() in files and len(file.inner_path.parts) > 1  # as SONG/vocals.wav
    name = str(file.inner_path.parent if is_named_by_folder else file.inner_path.with_suffix(""))
    parts = {role.lower(): from_file(folder.root / files[role].path) for role in sorted(files)}
    group = (file.speaker or folder.name) if "clean" in parts else name
    return Item(name, group, parts, split_names=file.split_names)


def _items_from_paths(folder: Folder, files: list[_File], layout: Layout) -> list[Item[Recording]]:
    """The items that the layout makes of the files. Each takes the speaker and split of any of its files."""
    wrappers = 0 if layout == "songs" else count_wrappers([file.inner_path for file in files])
    items: dict[tuple[str, object], Item[Recording]] = {}
    described = set()
    for file, (path, folders) in zip(files, find_splits([file.path for file in files], layout), strict=True):
        name, group, role = PLACES[layout](path, folder.name)
        if wrappers:
            _, group, _ = PLACES[layout](PurePosixPath(*path.parts[wrappers:]), folder.name)
        tracks: dict[str, int | None] = {normalise_name(role): None}
        if layout == "songs" and is_stem_file(path):
            name = group = str(path.with_suffix("").with_suffix(""))
            tracks = {stem: track for track, stem in enumerate(STEM_TRACKS)}

        # The two files of a pair may differ in how they store accents, and in the name of their split's folder.
        key = (normalise_name(name), strictest_split(folders) or folders) if layout == "pairs" else (name, folders)
        item = items.setdefault(key, Item(name, group, {}))
        item.split_names += file.split_names
        if not file.is_omitted:
            described.add(key)
        if file.speaker and layout != "songs":
            item.group = file.speaker
        elif layout == "speech" and wrappers:
            item.wrapper = path.parts[0]
        for role, track in tracks.items():
            recording = from_file(folder.root / file.path, track)
            if role in item.parts:
                raise UserError(f"{recording} and {item.parts[role]} are both {role} of {name}: remove one")
            item.parts[role] = recording
    return [item for key, item in items.items() if key in described]


def group_files(folder: Folder, layout: Layout, request: Request) -> list[Item[Recording]]:
    """Groups a folder's audio files into items, with the speakers and splits that it declares."""
    is_one_file = request.path.is_file()  # which is tried as audio, whatever it is called
    paths = [path for path in folder.paths if is_one_file or path.suffix.lower() in EXTENSIONS]
    if not paths:
        return []
    report_other_files(request.location, set(folder.paths) - {*paths, *folder.tables()})
    own_split = (folder.name,) if VOICEBANK_FOLDER.fullmatch(folder.name) else ()
    placed = zip(paths, find_splits(paths, layout), strict=True)
    files = [_File(path, inner_path, own_split + names) for path, (inner_path, names) in placed]

    rows = _apply_metadata(folder, files, layout, request)
    items = [_item_from_row(folder, row) for row in rows] or _items_from_paths(folder, files, layout)
    used = {recording.file for item in items for recording in item.parts.values()}
    if omitted := [str(file.path) for file in files if file.is_omitted and folder.root / file.path not in used]:
        problem = f"{len(omitted)} files are left out, as its metadata omits them"
        warn_in_main_process(f"{folder.root}: {problem}: {listing(omitted)}")
    return items


def folder_items(source: Path, layout: Layout) -> list[Item[Recording]]:
    """Groups the audio files below a folder into items, of whatever split. One file is one item."""
    return group_files(Folder.scan(source), layout, Request(str(source)))
