"""From a folder, a table, a Hub dataset or `demo` to items. Nothing is decoded.

Each source gives rows, which are joined into items. Of those, the splits and speakers that were asked for are kept.
For streaming, a source gives shards, whose rows are read later.
"""

import glob
import itertools
import json
import os
import posixpath
import re
import tarfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import filelock
import huggingface_hub
import pyarrow

from .. import demo
from ..args import DataArgs, TrainArgs
from ..errors import UserError, as_user_error, first_line, listing, require, warn_in_main_process
from ..files import write_text
from . import folders, tables
from .cache import Recording, cache_root, files_of, short_hash
from .folders import Folder, Item, Layout, Row, Split, named_split, normalise_name, strictest_split

# LOCATION[:CONFIG[:SPLITS]]. A location has two characters or more, so C: is not one.
_SOURCE = re.compile(r"(.{2,}?)(?::([\w.=-]*)(?::(.+))?)?")
# NAME or NAME[START:STOP], where each bound is a row or a percentage, as in `datasets`.
_SPLIT = re.compile(r"([\w.-]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
# The name of a folder or table that says what it holds, and not whose voice that is.
_CONTAINER = re.compile(r"(wave?|flac|mp3|audio|clip|recording|vocal|raw|clean|(meta)?data|list|train|test)s?[\d_k]*")
_SAVED_MARKERS = ("state.json", "dataset_dict.json")  # `save_to_disk` writes one of these
_LIST_FORMATS = (*tables.TABLE_FORMATS, ".txt", ".lst", ".json")  # in which a corpus may list the files of a split
_NOT_LOADED = "is neither a folder here nor a dataset that could be loaded"
_ARCHIVES = {".zip", ".tar", ".tgz", ".7z", ".rar"}
_MAX_PATTERNS = 10_000  # in one download; many more would overflow Python's cache of compiled patterns


class _Slice(NamedTuple):
    """One term of a request such as train[:2%]+validation."""

    name: str
    start: str | None
    stop: str | None

    def matches(self, names: Collection[str]) -> set[str]:
        """Its own name among `names`. Failing that, a plain word such as dev takes each split of its kind."""
        same = {name for name in names if name.lower() == self.name.lower()}
        split = named_split(self.name) if self.name.isalpha() else None
        return same or {name for name in names if split and named_split(name) == split}

    def cut(self, items: list[Item]) -> list[Item]:
        def to_index(bound: str) -> int:
            return round(int(bound[:-1]) * len(items) / 100) if bound.endswith("%") else int(bound)

        return items[to_index(self.start) if self.start else None : to_index(self.stop) if self.stop else None]


@dataclass
class _Request:
    """A source as the user gave it, with the flags that apply to it."""

    location: str  # a path, a Hub dataset id, or demo
    layout: Layout
    purpose: Split = "train"  # what the audio is wanted for
    config: str | None = None
    slices: list[_Slice] = field(default_factory=list)  # empty to take what suits the purpose
    columns: dict[str, str] = field(default_factory=dict)  # the column for each role, or "" for none
    needs_speakers: bool = False  # the model learns each voice, so speakers that are in doubt are refused
    revision: str | None = None  # a Hub dataset's branch or tag, which becomes its commit once it is found

    @property
    def path(self) -> Path:
        return Path(os.path.expanduser(self.location))

    def table(self, dataset: Any, title: str) -> tables.Table:
        return tables.Table(dataset, title, self.columns, self.needs_speakers)

    def allows(self, split_name: str) -> bool:
        """A test split may only be used for testing."""
        return self.purpose == "test" or named_split(split_name) != "test"

    def allows_shard(self, path: PurePosixPath) -> bool:
        """The same rule for a shard's name and for its folders."""
        return all(map(self.allows, [path.stem, *filter(_is_test_name, path.parts[:-1])]))


def split_source(source: str) -> tuple[str, str | None, str | None, str | None]:
    """The location, configuration, splits and revision of a source. A path that exists is taken as it is."""
    match = _SOURCE.fullmatch(source)
    if not match or os.path.exists(os.path.expanduser(source)):
        return source, None, None, None
    location, _, revision = match[1].partition("@")
    if not _is_hub_location(Path(location)):
        return match[1], match[2] or None, match[3], None
    return location, match[2] or None, match[3], revision or None


def _is_hub_location(path: Path) -> bool:
    return len(path.parts) == 2 and not path.parent.exists()


def is_hub_id(source: str) -> bool:
    """Whether a source has the form USER/NAME, and there is no such folder USER here."""
    return _is_hub_location(Path(split_source(source)[0]))


def _make_request(source: str, layout: Layout, args: DataArgs, purpose: Split, needs_speakers: bool) -> _Request:
    """Reads a source's own configuration and splits, or else those of the flags."""
    location, config, splits, revision = split_source(source)
    # --dataset_config and --dataset_split describe --dataset, not the noise, the validation set or a run's test set.
    if source in args.dataset:
        config = config or args.dataset_config
        if purpose == "train" or not isinstance(args, TrainArgs):
            splits = splits or args.dataset_split
    require(all("=" in pair for pair in args.columns), "--columns takes ROLE=COLUMN, such as clean=target")
    columns = {} if layout == "noise" else dict(pair.split("=", 1) for pair in args.columns)
    request = _Request(location, layout, purpose, config, [], columns, needs_speakers, revision)
    for term in splits.split("+") if splits else []:
        match = _SPLIT.fullmatch(term.strip())
        if not match:
            raise UserError(f"{splits!r} is not a split: give a name, such as train, or a+b, or train[:2%]")
        require(request.allows(match[1]), f"{source}, split {splits}: a test split is only scored")
        request.slices.append(_Slice(*match.groups()))
    return request


def _with_revision(dataset_id: str, revision: str | None) -> str:
    return f"{dataset_id}@{revision}" if revision else dataset_id


@dataclass
class _Repository:
    """One commit of a dataset repository."""

    id: str
    commit: str
    files: list[str]

    @classmethod
    def find(cls, dataset_id: str, revision: str | None) -> "_Repository | None":
        """Lists a revision, or without a connection gives its last listing. None if there is neither."""

        def record(revision: str | None) -> Path:
            return cache_root() / "hub" / f"{_with_revision(dataset_id, revision).replace('/', '--')}.json"

        try:
            commit = huggingface_hub.dataset_info(dataset_id, revision=revision).sha or "main"
            files = huggingface_hub.list_repo_files(dataset_id, repo_type="dataset", revision=commit)
        except Exception as error:  # the client raises many unrelated types
            if record(revision).is_file():
                return cls(**json.loads(record(revision).read_bytes()))
            has_answered = isinstance(error, huggingface_hub.errors.HfHubHTTPError)
            require(not has_answered, f"{_with_revision(dataset_id, revision)} {_NOT_LOADED} ({first_line(error)})")
            return None
        repository = cls(dataset_id, commit, files)
        with suppress(OSError):  # the cache may be read-only, or another process may be writing the same
            for name in (revision, commit):
                write_text(record(name), json.dumps(vars(repository)))
        return repository

    @property
    def root(self) -> Path:
        """The folder in the Hub's cache into which the files are fetched."""
        name = "datasets--" + self.id.replace("/", "--")
        return Path(huggingface_hub.constants.HF_HUB_CACHE, name, "snapshots", self.commit)

    def folder(self, top: str = "") -> Folder:
        """The files below a top-level folder, or all of them, in the order in which a copy would be listed."""
        prefix = top and f"{top}/"
        files = [file.removeprefix(prefix) for file in self.files if file.startswith(prefix) and "/." not in f"/{file}"]
        files.sort(key=lambda file: (file.split("/")[:-1], file))
        return Folder.of(self.root / top, top or self.id.rpartition("/")[2], files)

    def fetch(self, files: Iterable[Path]) -> None:
        """Downloads those of these files, below `root`, that the repository has, unless they are all there."""
        root = self.root
        others = set(map(PurePosixPath, self.files))
        wanted = others & {PurePosixPath(*file.relative_to(root).parts) for file in files if file.is_relative_to(root)}
        others -= wanted
        # The client tries each pattern on each file, so a wildcard stands for files wherever it takes no others.
        mixed = {(folder, path.suffix) for path in others for folder in path.parents}
        if all((root / path).exists() for path in wanted):
            return
        lock = filelock.FileLock(cache_root() / "hub" / f"{self.commit}.lock")  # or each process asks for each file
        with as_user_error(f"{self.id} could not be fetched from the Hub"), lock:
            patterns = set()
            for path in wanted:
                if not (root / path).exists():
                    name = glob.escape(path.name) if (path.parent, path.suffix) in mixed else f"*{path.suffix}"
                    patterns.add(str(PurePosixPath(glob.escape(str(path.parent)), name)))
            for start in range(0, len(patterns), _MAX_PATTERNS):
                batch = sorted(patterns)[start : start + _MAX_PATTERNS]
                huggingface_hub.snapshot_download(
                    self.id, repo_type="dataset", revision=self.commit, allow_patterns=batch
                )

    def fetch_items(self, items: list[Item[Recording]]) -> None:
        """Downloads the files of these items, and renews their cache keys in place."""
        root = self.root
        recordings = [recording for item in items for recording in item.parts.values()]
        self.fetch(files_of(recordings))
        for recording in recordings:
            if recording.file and recording.file.is_relative_to(root):
                # The link's target is named by its content, so a new commit leaves the keys of other files as they are.
                recording.version = Recording.of(recording.file.resolve(), recording.track).version
                recording.label = recording.label.replace(str(root), self.id)


def _find_repository(source: str, request: _Request, args: DataArgs) -> _Repository | None:
    """Pins the request to the commit with which the run began, or else to the revision's newest."""
    require(is_hub_id(source), f"{source} does not exist: give a folder, a Hub dataset id, or demo")
    commits = args.commits if isinstance(args, TrainArgs) else {}
    name = _with_revision(request.location, request.revision)
    repository = _Repository.find(request.location, commits.get(name, request.revision))
    if repository:
        request.revision = commits[name] = repository.commit
    return repository


def _choose_splits(available: list[str], request: _Request) -> list[str]:
    """Of a table's own splits, those that were asked for, else the one that suits the purpose, else the only one."""
    if request.slices and len(available) > 1:  # within an only split, the request may mean a split column
        for term in request.slices:
            require(term.matches(available), f"it has no split {term.name}, only {', '.join(available)}")
        return [name for name in available if any(name in term.matches(available) for term in request.slices)]
    suitable = [name for name in available if named_split(name) == request.purpose]
    matches = [name for name in suitable if name in (request.purpose, "validation")] or suitable or available
    require(len(matches) == 1, f"it has the splits {', '.join(available)}: choose one with --dataset_split")
    require(request.allows(matches[0]), "it has only a test split, which is only scored")
    return matches


def _keep_splits(builder: Any, names: list[str], request: _Request) -> None:
    """Leaves a `datasets` builder with only these splits, and without files whose paths call them test shards."""
    import datasets

    files = builder.config.data_files
    builder.config.data_files = datasets.data_files.DataFilesDict()
    for name in names:
        root = posixpath.commonpath([posixpath.dirname(file) for file in files[name]])
        kept = [file for file in files[name] if request.allows_shard(PurePosixPath(file).relative_to(root))]
        splits = {file: named_split(PurePosixPath(file).stem) for file in kept}
        if "train" in splits.values():  # `datasets` takes all of training_data/ for training, even its val-0.tar
            kept = [file for file in kept if splits[file] != "valid"]
        require(kept, f"its split {name} holds only test shards, which are only scored")
        builder.config.data_files[name] = datasets.data_files.DataFilesList(kept, files[name].origin_metadata)


def _load_shards(location: str, request: _Request) -> dict[str, Any]:
    """The tables of a folder or a Hub dataset, by split. `load_dataset` would fetch and prepare every split."""
    import datasets

    if any(Path(location, marker).is_file() for marker in _SAVED_MARKERS):
        saved = datasets.load_from_disk(location)
        if isinstance(saved, datasets.DatasetDict):
            return saved
        return {"test" if "test" in (Path(location).name, named_split(str(saved.split))) else "train": saved}

    # A folder for each choice, because `datasets` would take a part of the splits for all of them.
    choice = [term.name for term in request.slices] or request.purpose
    key = [_with_revision(location, request.revision), request.config, choice, request.purpose == "test"]
    cache_dir = str(cache_root() / "tables" / short_hash(key))
    builder = datasets.load_dataset_builder(location, request.config, revision=request.revision, cache_dir=cache_dir)
    if files := builder.config.data_files:  # without a connection there are none, and the cached splits are used
        _keep_splits(builder, _choose_splits(list(map(str, files)), request), request)
    try:
        builder.download_and_prepare(verification_mode="no_checks")  # the checks expect every split
    except datasets.exceptions.DatasetGenerationError as error:  # whose own message gives no reason
        raise error.__cause__ or error from None
    return builder.as_dataset()


def _table_rows(request: _Request, location: Path | str, folder: Path) -> list[Row]:
    """The rows of a table's file, of a folder of shards or of a Hub dataset. Its paths start from `folder`."""
    import datasets  # slow to import, and --help does not need it

    path = Path(location)
    splits = {}
    if path.is_file():
        is_test_shard = "-of-" in path.name and named_split(path.stem) == "test"  # as test-00000-of-00002.parquet
        splits["test" if is_test_shard else "train"] = tables.read_table(path)
    with as_user_error(f"{request.location} {_NOT_LOADED}"):
        splits = splits or _load_shards(str(location), request)
        names = _choose_splits(list(map(str, splits)), request)
    dataset = datasets.concatenate_datasets([splits[name] for name in names])
    rows = tables.table_rows(request.table(dataset, request.location), request.layout, folder)
    if request.slices and names != ["train"]:  # which is what `datasets` calls an undivided table too
        own_splits = [name for name in names for _ in range(len(splits[name]))]
        for row, name in zip(rows, own_splits, strict=True):
            row.split_names = (name, *row.split_names)
    return rows


def _is_test_name(stem: str) -> bool:
    """Whether a file's or a folder's name says nothing but that it is a test split."""
    return bool(folders.SPLIT_FOLDER.fullmatch(stem)) and named_split(stem) == "test"


def _refuse_test_list(folder: Folder) -> None:
    """Refuses a folder with a list such as Common Voice's test.tsv, since nothing else would hold its files out."""
    audio_stems = {path.stem for path in folder.audio}  # test_01.txt beside test_01.wav is a transcript
    for path in folder.others:
        if path.suffix.lower() in _LIST_FORMATS and _is_test_name(path.stem) and path.stem not in audio_stems:
            remedy = "give a table of the training files as the source, or a metadata.csv with a split column"
            raise UserError(f"{folder.root / path} seems to list a test split, which would be trained on: {remedy}")


def _folder_rows(request: _Request, folder: Folder) -> list[Row]:
    """The rows of a folder's audio files, as its metadata amends them."""
    metadata = tables.metadata_files(folder)
    folders.report_other_files(request.location, set(folder.others) - set(metadata))
    rows = folders.file_rows(folder, request.layout)
    if metadata:
        found = [request.table(tables.read_table(folder.root / path), str(folder.root / path)) for path in metadata]
        rows = tables.apply_metadata(rows, folder, found, request.layout)
    if request.purpose == "train" and not any(row.split_names for row in rows):
        _refuse_test_list(folder)
    return rows


def _shards(folder: Folder) -> list[PurePosixPath]:
    return [
        path for path in folder.others if path.suffix in tables.SHARD_EXTENSIONS and path.stem.lower() != "metadata"
    ]


def _refuse_archives(request: _Request, folder: Folder) -> None:
    archives = [str(path) for path in folder.others if _ARCHIVES.intersection(path.suffixes)]
    remedy = "unpack them and give that folder. If they are WebDataset shards, --streaming true reads them as --dataset"
    problem = f"{request.location} keeps its files in archives ({listing(archives, 2)})"
    require(folder.audio or _shards(folder) or not archives, f"{problem}: {remedy}")


def _local_rows(request: _Request, is_only_source: bool) -> list[Row]:
    """Reads a folder as audio files if it has any, and otherwise as a table."""
    path = demo.folder(request.layout, request.purpose) if request.location == "demo" else request.path
    if path.is_file() and path.suffix.lower() in tables.TABLE_FORMATS:
        return _table_rows(request, path, path.parent)
    folder = Folder.scan(path)
    _refuse_archives(request, folder)
    if not folder.audio:
        return _table_rows(request, path, path) if _shards(folder) else []
    if is_only_source:  # among several, the flags may be meant for another
        require(not request.config, f"{request.location} holds audio files, so it has no --dataset_config")
        if request.columns.get("speaker") or request.columns.get("split"):
            require(tables.metadata_files(folder), f"{request.location} has no metadata.csv for --columns to describe")
    return _folder_rows(request, folder)


def _hub_rows(request: _Request, repository: _Repository) -> list[Row]:
    """Reads a repository as the same folder, without fetching its audio. Shards that name splits make it a table."""
    folder = repository.folder()
    _refuse_archives(request, folder)
    if folder.audio and not any(named_split(str(path)) for path in _shards(folder)):
        name = request.config  # a repository of audio files keeps a configuration in a folder of its name
        if name and any(file.startswith(f"{name}/") for file in repository.files):
            folder = repository.folder(name)
        else:
            require(name in (None, "default"), f"{request.location} holds audio files, but no folder called {name}")
        if folder.audio:
            repository.fetch(folder.root / path for path in tables.metadata_files(folder))
            return _folder_rows(request, folder)
    if any(marker in repository.files for marker in _SAVED_MARKERS):
        repository.fetch(repository.root / file for file in repository.files)
        return _table_rows(request, repository.root, repository.root)
    return _table_rows(request, request.location, repository.root)


def _take_slices(items: list[Item[Recording]], request: _Request) -> list[Item[Recording]]:
    """The splits that were asked for by name. They lose that name, and so serve the request's purpose."""
    is_undivided = not any(item.split_names for item in items)
    unnamed = ("train", request.purpose) if is_undivided else ("train",)
    names = {name for item in items for name in item.split_names or unnamed}
    selected = []
    for term in request.slices:
        wanted = term.matches(names)
        require(wanted, f"{request.location} has no split {term.name}, only {listing(sorted(names), 20)}")
        lost = wanted | {name for name in names if named_split(name) and named_split(name) == named_split(term.name)}
        for item in term.cut([item for item in items if wanted.intersection(item.split_names or unnamed)]):
            others = tuple(name for name in item.split_names if name not in lost)
            selected.append(replace(item, split=strictest_split(others), split_names=others))
    require(selected, f"{request.location} has nothing in the part of its split that was asked for")
    return selected


def _require_known_splits(source: str, names: Iterable[str]) -> None:
    unknown = listing(sorted({name for name in names if not named_split(name)}))
    remedy = "call it train, valid or test, or name the splits to use, as in --dataset_split train or SOURCE::train"
    require(not unknown, f"{source} has the unknown split {unknown}: {remedy}")


def _select_split(items: list[Item[Recording]], request: _Request) -> list[Item[Recording]]:
    """Keeps the items of one source that may be used for the request's purpose.

    Validation and testing take the split that the source declares for them, if it does. Training keeps the declared
    validation items too, for `load` to set apart. Only testing ever gets test items.
    """
    source = request.location
    declared = [item for item in items if item.split == request.purpose]
    if request.purpose != "train" and declared:
        if len(declared) < len(items) and items[0].row is not None:
            warn_in_main_process(f"{source}: only the {len(declared)} rows of its {request.purpose} split are used")
        return declared
    kept = [item for item in items if item.split != "test"]
    require(kept, f"{source} holds only a test split, which is never trained or validated on")
    _require_known_splits(source, (name for item in kept for name in item.split_names))
    if len(kept) < len(items):
        warn_in_main_process(f"{source}: its test split ({len(items) - len(kept)} items) is left for score.py")
    if request.purpose == "train" and all(item.split == "valid" for item in kept):  # as in LibriSpeech's dev-clean
        warn_in_main_process(f"{source} has no training split, so its validation split serves as one")
        return [replace(item, split=None) for item in kept]
    return kept


def _select_by_pattern(items: list[Item[Recording]], request: _Request, args: DataArgs) -> list[Item[Recording]]:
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
    """Deals with names that may stand for several voices.

    A name such as wavs that several sources share gives way to that of the nearest other folder, in place. The other
    cases cannot be settled, and are refused if the model learns each voice.
    """
    speakers = defaultdict(set)  # the speakers' names in each source
    sharing: dict[str, dict[str, None]] = defaultdict(dict)  # the sources of each speaker, in order
    for item in items:
        speakers[item.source].add(item.group)
        sharing[item.group][item.source] = None
    for item in items:
        sources = sharing[item.group]
        is_container = _CONTAINER.fullmatch(item.group.lower())
        if needs_speakers and is_container and not item.is_labelled and len(speakers[item.source]) > 1:
            has_subfolders = item.group in item.name.split("/")[:-2]  # as wav48/p225/1.wav, beside a stray file
            problem = f"all the folders within {item.group} of {item.source} would be one speaker"
            require(not has_subfolders, f"{problem}: give that folder itself, or --speaker_pattern")
        if len(sources) == 1:
            continue
        if is_container:
            path = Path(os.path.abspath(os.path.expanduser(split_source(item.source)[0])))
            above = path.parent.parts if path.is_file() else path.parts
            item.group = normalise_name([name for name in above if not _CONTAINER.fullmatch(name.lower())][-1])
        elif needs_speakers and item.is_labelled and item.group.isdecimal():
            problem = f"{' and '.join(sources)} each have a speaker {item.group}, which may be one speaker or not"
            is_one_table = len({split_source(source)[:2] for source in sources}) == 1  # whose splits were asked for
            require(is_one_table, f"{problem}: give the speakers names, or put all the rows into one table")
        elif needs_speakers and item.row is None and item.name.startswith(f"{item.group}/"):
            problem = f"{' and '.join(sources)} each hold only the folder {item.group}, which may be one speaker or not"
            remedy = "give those folders themselves if it is, or else --speaker_pattern '^([^/]+)/'"
            require(any(len(speakers[source]) > 1 for source in sources), f"{problem}: {remedy}")


def _find_in_source(source: str, request: _Request, args: DataArgs) -> tuple[list[Item], list[Item]]:
    """The items that one source gives for the request, and those of its test split."""
    repository = None
    if request.location == "demo" or request.path.exists():
        rows = _local_rows(request, args.dataset == [source])
    else:
        repository = _find_repository(source, request, args)
        # Without a listing, `datasets` may have the table in its cache, and otherwise gives the reason.
        rows = _hub_rows(request, repository) if repository else _table_rows(request, request.location, Path())
    found = folders.join_rows(rows)
    require(found, f"{source} holds no audio files")
    for item in found:
        item.source = source
        item.group = normalise_name(item.group)
        item.split = strictest_split(item.split_names)

    items = _select_split(_take_slices(found, request) if request.slices else found, request)
    if args.speaker_pattern and request.layout != "noise":
        require(request.layout != "songs", "--speaker_pattern does not apply to songs")
        items = _select_by_pattern(items, request, args)
    if repository and not (isinstance(args, TrainArgs) and args.dry_run):
        repository.fetch_items(items)
    return items, [item for item in found if item.split == "test"]


def _refuse_test_source(request: _Request, sources: list[str]) -> None:
    """Refuses a test split among several sources to train on, as a shell gives it for CORPUS/*."""
    is_meant = len(sources) == 1 or not _is_test_name(request.path.stem)
    require(is_meant, f"{request.location} is a test split, which is never trained on: leave it out")


def find_with_test(
    sources: list[str], layout: Layout, args: DataArgs, split: Split, needs_speakers: bool = False
) -> tuple[list[Item[Recording]], list[Item[Recording]]]:
    """What `find` gives, and the test items that the sources declare. `needs_speakers` refuses doubtful speakers."""
    with as_user_error("--speaker_pattern is not a regular expression"):
        re.compile(args.speaker_pattern or "")
    needs_speakers = needs_speakers and not args.speaker_pattern
    items = []
    test = []
    for source in sources:
        request = _make_request(source, layout, args, split, needs_speakers)
        if split == "train" and isinstance(args, TrainArgs):
            _refuse_test_source(request, sources)
        found, declared_test = _find_in_source(source, request, args)
        items += found
        test += declared_test
    if layout == "speech":
        _keep_speakers_apart(items, needs_speakers)
    return items, test


def find(sources: list[str], layout: Layout, args: DataArgs, split: Split) -> list[Item[Recording]]:
    """Lists the items in folders, files, Hub datasets or `demo`. A source with splits gives only what suits `split`."""
    return find_with_test(sources, layout, args, split)[0]


@dataclass
class Shard:
    """One parquet or WebDataset file, for streaming."""

    request: _Request
    file: str
    dataset: Any  # the `datasets.IterableDataset` of its whole split
    index: int  # this file's position among the shards of `dataset`

    def rows(self, offset: int, stride: int) -> Iterator[Row | str]:
        """Reads those of the rows [offset::stride] that may serve the request's purpose.

        Damage ends the shard, with a description of it. A failed connection is an error, since it may pass.
        """
        with as_user_error(f"{self.file} cannot be streamed"):
            try:
                yield from self._rows(offset, stride)
            except (tarfile.TarError, json.JSONDecodeError, pyarrow.ArrowInvalid) as error:
                yield f"the rest of {self.file}, which is damaged ({first_line(error)})"

    def _rows(self, offset: int, stride: int) -> Iterator[Row]:
        request = self.request
        numbers = itertools.count()
        for part in tables.stream_shard(self.dataset.shard(self.dataset.num_shards, self.index)):
            table = tables.Table(part, Path(self.file).name, request.columns, False, request.purpose)
            for row, number in zip(tables.table_rows(table, request.layout, Path()), numbers, strict=False):
                if number % stride == offset and self._is_wanted(row):
                    yield replace(row, source=self.file, row=number)

    def _is_wanted(self, row: Row) -> bool:
        request = self.request
        if "test" in map(named_split, PurePosixPath(row.name).parts[:-1]):  # a tar's folder, such as test_reverb/
            return False
        names = row.split_names or ("train",)
        if request.slices and self.dataset.split != "train":  # which is what `datasets` calls an undivided table too
            names = (str(self.dataset.split), *row.split_names)
        asked_for = {name for term in request.slices for name in term.matches(names)}
        if request.slices and not asked_for:
            return False
        _require_known_splits("it", set(names) - asked_for)
        return strictest_split(set(names) - asked_for) in (None, "train", request.purpose)


def find_shards(source: str, layout: Layout, args: TrainArgs) -> list[Shard]:
    """A source's shards for training, and those of the validation splits that it declares."""
    import datasets

    request = _make_request(source, layout, args, "train", needs_speakers=False)
    _refuse_test_source(request, args.dataset)
    with as_user_error(f"{source} cannot be streamed"):
        require(not any(term.start or term.stop for term in request.slices), "give whole splits, and no slice")
        require(source != "demo" and not request.path.is_file(), "give a folder of shards, or a Hub dataset")
        if not request.path.exists():
            _find_repository(source, request, args)
        location = os.path.expanduser(request.location)
        builder = datasets.load_dataset_builder(location, request.config, revision=request.revision)
        require(builder.name in ("parquet", "webdataset"), "it holds no parquet or WebDataset shards")
        available = list(map(str, builder.config.data_files))
        for_validation = replace(request, purpose="valid", slices=[])
        requests = {name: for_validation for name in available if named_split(name) == "valid"}
        requests |= dict.fromkeys(_choose_splits(available, request), request)
        _keep_splits(builder, list(requests), request)
        if builder.name == "webdataset":  # it would infer features that need torchcodec
            builder.info.features = datasets.Features(__key__=datasets.Value("string"))
        shards = []
        for name, dataset in builder.as_streaming_dataset().items():
            if builder.name == "webdataset":  # its files then stay bytes
                dataset.info.features = None
            files = builder.config.data_files[name]
            shards += [Shard(requests[name], file, dataset, index) for index, file in enumerate(files)]
    return shards


def folder_items(source: Path, layout: Layout) -> list[Item[Recording]]:
    """The items below a folder, of whatever split. One file is one item."""
    return folders.join_rows(_folder_rows(_Request(str(source), layout, "test"), Folder.scan(source)))


def match_name(name: str, known: Iterable[str]) -> str:
    """The one of the `known` names that is typed as `name` is, or else `name`."""
    return next((other for other in known if normalise_name(other) == normalise_name(name)), name)


def match_speakers(items: Iterable[Item], known: Iterable[str]) -> None:
    """Gives each item's speaker the name that it has among `known`, in place.

    Accents may be stored differently there. And a wrapper that bears a known name is that speaker's own folder.
    """
    spellings = {normalise_name(name): name for name in known}
    for item in items:
        if normalise_name(item.group) in spellings:
            item.group = spellings[normalise_name(item.group)]
        elif item.wrapper and normalise_name(item.wrapper) in spellings:
            item.group = spellings[normalise_name(item.wrapper)]
            item.wrapper = None
