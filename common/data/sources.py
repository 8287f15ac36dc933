"""Finding the audio in a folder, a table, a Hub dataset or `demo`, and grouping it into items. Nothing is decoded."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import huggingface_hub

from .. import demo
from ..args import DataArgs, TrainArgs
from ..errors import UserError, as_user_error, listing, progress, require, warn_in_main_process
from ..files import write_text
from .cache import cache_root
from .files import EXTENSIONS, audio_files
from .folders import Folder, folder_items, group_files
from .layouts import ROLE, SPLIT_FOLDER, named_split, strictest_split
from .recordings import Item, Layout, Recording, Split, from_file, normalise_name
from .request import Request, make_request, split_source
from .tables import SAVED_MARKERS, SHARD_EXTENSIONS, TABLE_FORMATS, group_rows

__all__ = ["EXTENSIONS", "ROLE", "Recording", "audio_files", "find", "folder_items", "from_file"]
_THREADS = 8  # that download files
# The name of a folder or table that says what it holds, and not whose voice that is.
_CONTAINER = re.compile(r"(wave?|flac|mp3|audio|clip|recording|vocal|raw|clean|(meta)?data|list|train|test)s?[\d_k]*")


@dataclass
class Repository:
    """One commit of a dataset repository."""

    id: str
    commit: str
    files: list[str]

    @classmethod
    def find(cls, dataset_id: str) -> "Repository | None":
        """Lists the newest commit, or without a connection the one that was listed last. None if there is neither."""
        record = cache_root() / "hub" / f"{dataset_id.replace('/', '--')}.json"
        try:
            commit = huggingface_hub.dataset_info(dataset_id).sha or "main"
            files = huggingface_hub.list_repo_files(dataset_id, repo_type="dataset", revision=commit)
        except Exception:  # the client raises many unrelated types
            return cls(**json.loads(record.read_bytes())) if record.is_file() else None
        repository = cls(dataset_id, commit, files)
        with suppress(OSError):  # the cache may be read-only, or another process may be writing the same
            write_text(record, json.dumps(vars(repository)))
        return repository

    @property
    def root(self) -> Path:
        """The folder in the Hub's cache into which the files are fetched."""
        name = "datasets--" + self.id.replace("/", "--")
        return Path(huggingface_hub.constants.HF_HUB_CACHE, name, "snapshots", self.commit)

    def folder(self) -> Folder:
        """The files, in the order in which a copy of the repository would be listed."""
        paths = [path for path in map(PurePosixPath, self.files) if not any(part[0] == "." for part in path.parts)]
        paths.sort(key=lambda path: (path.parts[:-1], path.name))
        return Folder(self.root, self.id.rpartition("/")[2], paths)

    def fetch(self, files: Iterable[str]) -> None:
        """Downloads those of these files that are not there yet."""

        def download(file: str) -> None:
            huggingface_hub.hf_hub_download(self.id, file, repo_type="dataset", revision=self.commit)

        missing = sorted({file for file in files if not (self.root / file).exists()})
        with as_user_error(f"{self.id} could not be fetched from the Hub"), ThreadPoolExecutor(_THREADS) as pool:
            list(progress(pool.map(download, missing), "Fetching", total=len(missing), leave=False, delay=2))

    def fetch_items(self, items: list[Item[Recording]]) -> None:
        """Downloads the files of these items, and renews their cache keys in place."""
        root = self.root
        wanted = []
        for item in items:
            for role, recording in item.parts.items():
                if isinstance(recording.file, Path) and recording.file.is_relative_to(root):
                    wanted.append((item, role, recording.file.relative_to(root).as_posix()))
        self.fetch({file for _, _, file in wanted} & set(self.files))

        for item, role, file in wanted:
            # The link's target is named by its content, so a new commit leaves the keys of other files as they are.
            stored = from_file((root / file).resolve(), item.parts[role].track)
            label = f"{self.id}/{file}" if stored.track is None else f"{self.id}/{file}, track {stored.track + 1}"
            item.parts[role] = replace(stored, label=label, file=root / file)


def is_hub_id(source: str) -> bool:
    """Whether a source has the form USER/NAME, and there is no such folder USER here."""
    path = Path(split_source(source)[0])
    return len(path.parts) == 2 and not path.parent.exists()


def _has_shards(folder: Folder) -> bool:
    return any(path.suffix in SHARD_EXTENSIONS and path.stem.lower() != "metadata" for path in folder.paths)


def _local_items(request: Request, layout: Layout, is_only_source: bool) -> list[Item[Recording]]:
    """Reads a folder as audio files if it has any, and otherwise as a table."""
    path = demo.folder(layout, request.purpose) if request.location == "demo" else request.path
    if path.is_file() and path.suffix.lower() in TABLE_FORMATS:
        return group_rows(request, layout, path, path.parent)
    folder = Folder.scan(path)
    items = group_files(folder, layout, request)
    if not items and _has_shards(folder):
        return group_rows(request, layout, path, path)
    if is_only_source:  # among several, the flags may be meant for another
        require(not request.config, f"{request.location} holds audio files, so it has no --dataset_config")
        has_labels = request.columns.get("speaker") or request.columns.get("split")
        require(not has_labels or folder.tables(), f"{request.location} has no metadata.csv for --columns to describe")
    return items


def _hub_items(request: Request, layout: Layout, repository: Repository | None) -> list[Item[Recording]]:
    """Reads a repository as a table if it has shards, and otherwise as the same folder. No audio file is fetched."""
    if repository is None:  # `datasets` may have it in its cache, and otherwise gives the reason
        return group_rows(request, layout, None, Path())

    folder = repository.folder()
    if not _has_shards(folder):
        repository.fetch(map(str, folder.tables()))
        name = request.config or "default"  # a repository of audio files keeps a configuration in a folder of its name
        if paths := [path.relative_to(name) for path in folder.paths if request.config and path.is_relative_to(name)]:
            folder = Folder(folder.root / name, name, paths)
        elif name != "default" and any(path.suffix.lower() in EXTENSIONS for path in folder.paths):
            raise UserError(f"{request.location} holds audio files, but no folder called {name}")
        if items := group_files(folder, layout, request):
            return items
    is_saved = any(marker in repository.files for marker in SAVED_MARKERS)
    if is_saved:
        repository.fetch(repository.files)
    return group_rows(request, layout, repository.root if is_saved else None, repository.root)


def table_items(source: str, layout: Layout, args: DataArgs, split: Split) -> list[Item[Recording]]:
    return find([source], layout, args, split)


def _take_requested(items: list[Item[Recording]], request: Request) -> list[Item[Recording]]:
    """The splits that were asked for by name. They lose that name, and so serve the request's purpose."""
    is_undivided = not any(item.split_names for item in items)
    unnamed = ("train", request.purpose) if is_undivided else ("train",)
    names = {name for item in items for name in item.split_names or unnamed}
    selected = []
    for term in request.slices:
        wanted = term.matches(names)
        require(wanted, f"{request.location} has no split {term.name}, only {listing(sorted(names), 20)}")
        members = [item for item in items if wanted.intersection(item.split_names or unnamed)]
        for row in term.rows(len(members)):
            item = members[row]
            others = [name for name in item.split_names if name not in wanted]
            others = [name for name in others if not named_split(name) or named_split(name) != named_split(term.name)]
            selected.append(replace(item, split=strictest_split(others), split_names=tuple(others)))
    require(selected, f"{request.location} has nothing in the part of its split that was asked for")
    return selected


def _select_split(items: list[Item[Recording]], request: Request) -> list[Item[Recording]]:
    """Keeps the items of one source that may be used for the request's purpose.

    Validation and testing take the split that the source declares for them, if it does. Training keeps the declared
    validation items too, for `load` to set apart. Only testing ever gets test items.
    """
    source = request.location
    if request.slices:
        items = _take_requested(items, request)
    declared = [item for item in items if item.split == request.purpose]
    if request.purpose != "train" and declared:
        if len(declared) < len(items) and items[0].row is not None:
            warn_in_main_process(f"{source}: only the {len(declared)} rows of its {request.purpose} split are used")
        return declared
    kept = [item for item in items if item.split != "test"]
    require(kept, f"{source} holds only a test split, which is never trained or validated on")
    unknown = listing(sorted({name for item in kept for name in item.split_names if not named_split(name)}))
    remedy = "call it train, valid or test, or name the splits to use, as in --dataset_split train or SOURCE::train"
    require(not unknown, f"{source} has the unknown split {unknown}: {remedy}")
    if len(kept) < len(items):
        warn_in_main_process(f"{source}: its test split ({len(items) - len(kept)} items) is left for score.py")
    if request.purpose == "train" and all(item.split == "valid" for item in kept):  # as in LibriSpeech's dev-clean
        warn_in_main_process(f"{source} has no training split, so its validation split serves as one")
        return [replace(item, split=None) for item in kept]
    return kept


def _select_by_pattern(items: list[Item[Recording]], request: Request, args: DataArgs) -> list[Item[Recording]]:
    """Applies --speaker_pattern. Among several sources, one that it matches nowhere keeps its own speakers."""
    source = request.location
    folder_name = request.path.resolve().name
    matched = []
    for item in items:
        if match := re.search(normalise_name(args.speaker_pattern or ""), normalise_name(f"{folder_name}/{item.name}")):
            matched.append(replace(item, group="_".join(filter(None, match.groups())) or match[0], wrapper=None))
    if not matched:
        problem = f"--speaker_pattern matches no path in {source}, such as {folder_name}/{items[0].name}"
        require([split_source(given)[0] for given in args.dataset] != [source], problem)
        warn_in_main_process(f"{problem}, so it keeps its own speakers")
        return items
    if len(matched) < len(items):
        count = len(items) - len(matched)
        warn_in_main_process(f"{source}: {count} items are left out, because --speaker_pattern does not match them")
    return matched


def _keep_speakers_apart(items: list[Item[Recording]], needs_speakers: bool) -> None:
    """Where several sources have a speaker such as wavs, names each after the nearest other folder, in place."""
    speakers = defaultdict(set)
    for item in items:
        speakers[item.source].add(item.group)
    for item in items:
        sharing = [source for source, names in speakers.items() if item.group in names]
        if len(sharing) > 1 and _CONTAINER.fullmatch(item.group.lower()):
            path = Path(os.path.abspath(os.path.expanduser(split_source(item.source)[0])))
            folders = path.parent.parts if path.is_file() else path.parts
            item.group = normalise_name([name for name in folders if not _CONTAINER.fullmatch(name.lower())][-1])
        elif len(sharing) > 1 and needs_speakers and item.row is None and item.name.startswith(f"{item.group}/"):
            problem = f"{' and '.join(sharing)} each hold only the folder {item.group}, which may be one speaker or not"
            remedy = "give those folders themselves if it is, or else --speaker_pattern '^([^/]+)/'"
            require(any(len(speakers[source]) > 1 for source in sharing), f"{problem}: {remedy}")


def _find_in_source(source: str, layout: Layout, request: Request, args: DataArgs) -> tuple[list[Item], list[Item]]:
    repository = None
    if request.location == "demo" or request.path.exists():
        found = _local_items(request, layout, args.dataset == [source])
    else:
        require(is_hub_id(source), f"{source} does not exist: give a folder, a Hub dataset id, or demo")
        repository = Repository.find(request.location)
        found = _hub_items(request, layout, repository)
    require(found, f"{source} holds no audio files")
    for item in found:
        item.source = source
        item.group = normalise_name(item.group)
        item.split = strictest_split(item.split_names)

    items = _select_split(found, request)
    if args.speaker_pattern and layout != "noise":
        require(layout != "songs", "--speaker_pattern does not apply to songs")
        items = _select_by_pattern(items, request, args)
    if repository and not (isinstance(args, TrainArgs) and args.dry_run):
        repository.fetch_items(items)
    return items, [item for item in found if item.split == "test"]


def find_with_test(
    sources: list[str], layout: Layout, args: DataArgs, split: Split, needs_speakers: bool = False
) -> tuple[list[Item[Recording]], list[Item[Recording]]]:
    """What `find` gives, and the test items that the sources declare. `needs_speakers` refuses doubtful speakers."""
    needs_speakers = needs_speakers and not args.speaker_pattern
    items = []
    test = []
    for source in sources:
        request = make_request(source, args, split)
        request.needs_speakers = needs_speakers
        if layout == "noise":
            request.columns = {}
        is_test = SPLIT_FOLDER.fullmatch(request.path.stem) and named_split(request.path.stem) == "test"
        if is_test and split == "train" and isinstance(args, TrainArgs):  # as a shell gives it for CORPUS/*
            require(len(sources) == 1, f"{source} is a test split, which is never trained on: leave it out")
        found, declared_test = _find_in_source(source, layout, request, args)
        items += found
        test += declared_test
    if layout == "speech":
        _keep_speakers_apart(items, needs_speakers)
    return items, test


def find(sources: list[str], layout: Layout, args: DataArgs, split: Split) -> list[Item[Recording]]:
    """Lists the items in folders, files, Hub datasets or `demo`. A source with splits gives only what suits `split`."""
    return find_with_test(sources, layout, args, split)[0]
