"""Grouping the audio files of a folder, or of a Hub repository, into items."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..errors import UserError, require, warn_in_main_process
from .files import EXTENSIONS, all_files, report_other_files
from .layouts import (
    PLACES,
    STEM_TRACKS,
    count_wrappers,
    find_split_folders,
    is_stem_file,
    named_split,
    voicebank_split,
)
from .metadata import METADATA_NAMES, Row, read_metadata
from .recordings import Item, Layout, Recording, Split, from_file, listing, typed_form
from .request import Request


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


@dataclass
class _File:
    path: PurePosixPath  # from the root
    inner_path: PurePosixPath  # the same without the folder of its split
    split: Split | None
    split_name: str  # what a request calls its split
    speaker: str | None = None  # from a metadata file, in place of what the path says


def _declare_splits(folder: Folder, paths: list[PurePosixPath]) -> list[_File]:
    """Each file with the split that its folders declare."""
    depth, splits = find_split_folders(paths)
    files = []
    for path in paths:
        parts = path.parts
        if len(parts) > depth + 1 and parts[depth] in splits:
            inner_path = PurePosixPath(*parts[:depth], *parts[depth + 1 :])
            files.append(_File(path, inner_path, splits[parts[depth]], parts[depth]))
        else:
            split = voicebank_split([folder.name, *parts[:-1]])
            files.append(_File(path, path, split, split or ""))
    return files


def _apply_metadata(folder: Folder, files: list[_File], rows: list[Row]) -> list[tuple[Row, dict[str, _File]]]:
    """Gives the files the speakers and splits of their rows. Returns each row whose files exist, with those by role."""
    by_path = {typed_form(str(file.path)): file for file in files}
    missing = [path for row in rows for path in row.files.values() if path not in by_path]
    if missing:
        warn_in_main_process(f"{folder.root} lacks {len(missing)} files that its metadata names: {listing(missing)}")

    matched = []
    for row in rows:
        if all(path in by_path for path in row.files.values()):
            matched.append((row, {role: by_path[path] for role, path in row.files.items()}))
    for row, row_files in matched:
        for file in row_files.values():
            file.speaker = row.speaker
            if row.split:
                file.split = "test" if row.split.lower().startswith("test") else named_split(row.split)
                file.split_name = row.split
    return matched


def _report_undescribed(folder: Folder, files: Sequence[_File]) -> None:
    if files:
        names = listing([str(file.path) for file in files])
        warn_in_main_process(f"{folder.root}: {len(files)} files are left out, as its metadata omits them: {names}")


def _items_from_rows(folder: Folder, matched: list[tuple[Row, dict[str, _File]]]) -> list[tuple[str, Item]]:
    """An item for each row that names several files, with the name of its split. It is named after its input."""
    items = []
    for row, files in matched:
        file = files.get("noisy") or files.get("mixture") or next(iter(files.values()))
        is_named_by_folder = file.path.stem.lower() in files and len(file.inner_path.parts) > 1  # as SONG/vocals.wav
        name = str(file.inner_path.parent if is_named_by_folder else file.inner_path.with_suffix(""))
        parts = {role.lower(): from_file(folder.root / files[role].path) for role in sorted(files)}
        group = (row.speaker or folder.name) if "clean" in parts else name
        items.append((file.split_name, Item(name, group, parts, file.split)))
    return items


def _items_from_paths(folder: Folder, files: list[_File], layout: Layout) -> list[tuple[str, Item]]:
    """The items that the layout makes of the files, each with the name of its split."""
    wrappers = 0 if layout == "songs" else count_wrappers([file.inner_path for file in files])
    items: dict[tuple[str, Split | None], tuple[str, Item]] = {}
    for file in files:
        path = file.inner_path
        name, group, role = PLACES[layout](path, folder.name)
        if wrappers:
            _, group, _ = PLACES[layout](PurePosixPath(*path.parts[wrappers:]), folder.name)
        tracks: dict[str, int | None] = {typed_form(role): None}
        if layout != "songs":
            group = file.speaker or group
        elif is_stem_file(path):
            name = group = str(path.with_suffix("").with_suffix(""))
            tracks = {stem: track for track, stem in enumerate(STEM_TRACKS)}

        # The two files of a pair may come from systems that store accents differently.
        key = typed_form(name) if layout == "pairs" else name
        _, item = items.setdefault((key, file.split), (file.split_name, Item(name, group, {}, file.split)))
        if layout == "pairs" and file.speaker:
            item.group = file.speaker
        if layout == "speech" and wrappers and not file.speaker:
            item.wrapper = path.parts[0]
        for role, track in tracks.items():
            recording = from_file(folder.root / file.path, track)
            if role in item.parts:
                raise UserError(f"{recording} and {item.parts[role]} are both {role} of {name}: remove one")
            item.parts[role] = recording
    return list(items.values())


def _matching_split(wanted: str, names: Collection[str]) -> str | None:
    """The split that is called `wanted`, or else by another plain word for it, as dev is for validation."""
    if wanted in names:
        return wanted
    split = named_split(wanted) if wanted.isalpha() else None  # train-clean-100 has no other name
    return next((name for name in names if split and name.isalpha() and named_split(name) == split), None)


def _select_requested(items: list[tuple[str, Item]], request: Request) -> list[Item]:
    """Keeps the splits that were asked for by name. They then serve the request's purpose, whatever they are called."""
    by_name = defaultdict(list)
    for split_name, item in items:
        by_name[split_name or "train"].append(item)

    is_undivided = not any(split_name for split_name, _ in items)
    if is_undivided and request.path.exists() and not any(term.start or term.stop for term in request.slices):
        warn_in_main_process(f"{request.location} has no splits, so --dataset_split is ignored for it")
        return [item for _, item in items]

    selected = []
    for term in request.slices:
        name = _matching_split(term.name, by_name)
        if name is None:
            warn_in_main_process(f"{request.location} has no split {term.name}, so --dataset_split is ignored for it")
            return [item for _, item in items]
        selected += [by_name[name][row] for row in term.rows(len(by_name[name]))]
    require(selected, f"{request.location} has nothing in the part of its split that was asked for")
    for item in selected:
        item.split = None
    return selected


def group_files(folder: Folder, layout: Layout, request: Request) -> list[Item[Recording]]:
    """Groups a folder's audio files into items, with the speakers and splits that it declares."""
    is_one_file = request.path.is_file()  # which is tried as audio, whatever it is called
    paths = [path for path in folder.paths if is_one_file or path.suffix.lower() in EXTENSIONS]
    if not paths:
        return []
    tables = [] if is_one_file else [path for path in folder.paths if path.name in METADATA_NAMES]
    report_other_files(request.location, set(folder.paths) - {*paths, *tables})

    files = _declare_splits(folder, paths)
    columns = {} if layout == "noise" else request.columns
    rows = [row for table in tables for row in read_metadata(folder.root, table, columns)]
    matched = _apply_metadata(folder, files, rows)
    described = {file.path for _, row_files in matched for file in row_files.values()}
    undescribed = [file for file in files if file.path not in described]
    if layout in ("pairs", "songs") and any(len(row.files) > 1 for row, _ in matched):
        _report_undescribed(folder, undescribed)
        items = _items_from_rows(folder, matched)
    else:
        # Beside files whose speakers are given, the others would make up a speaker named after their folder.
        if layout == "speech" and matched and (columns or any(file.speaker for file in files)):
            table_folders = {table.parent for table in tables}
            omitted = {file.path: file for file in undescribed if table_folders.intersection(file.path.parents)}
            _report_undescribed(folder, list(omitted.values()))
            files = [file for file in files if file.path not in omitted]
        items = _items_from_paths(folder, files, layout)

    if request.slices:
        return _select_requested(items, request)
    return [item for _, item in items]


def folder_items(source: Path, layout: Layout) -> list[Item[Recording]]:
    """Groups the audio files below a folder into items, with the splits that it declares. One file is one item."""
    return group_files(Folder.scan(source), layout, Request(str(source)))


def apply_speaker_pattern(items: list[Item], pattern: str, folder_name: str) -> list[Item]:
    """Names each item's speaker by the pattern's groups, in place. Returns the items whose path it matches."""
    matched = []
    for item in items:
        if match := re.search(typed_form(pattern), typed_form(f"{folder_name}/{item.name}")):
            item.group = "_".join(filter(None, match.groups())) or match[0]
            item.wrapper = None
            matched.append(item)
    return matched
