"""Finding the audio in a folder, a table, a Hub dataset or `demo`, and grouping it into items. Nothing is decoded."""

from pathlib import Path

from .. import demo
from ..errors import require, warn_in_main_process
from ..flags import DataArgs, TrainArgs
from .files import EXTENSIONS, audio_files
from .folders import Folder, apply_speaker_pattern, folder_items, group_files
from .hub import Repository
from .layouts import ROLE
from .metadata import METADATA_NAMES
from .recordings import Item, Layout, Recording, Split, from_file, listing, require_roles, typed_form
from .request import Request, make_request, split_source
from .table_loading import SAVED_MARKERS, SHARD_EXTENSIONS, TABLE_FORMATS, load_table
from .tables import group_rows

__all__ = [
    "EXTENSIONS",
    "ROLE",
    "Item",
    "Layout",
    "Recording",
    "Split",
    "audio_files",
    "find",
    "folder_items",
    "from_file",
    "is_hub_id",
    "listing",
    "require_roles",
    "table_items",
]


def is_hub_id(source: str) -> bool:
    """Whether a source has the form USER/NAME, and there is no such folder USER here."""
    path = Path(split_source(source)[0])
    return len(path.parts) == 2 and not path.parent.exists()


def _has_shards(folder: Folder) -> bool:
    return any(path.suffix in SHARD_EXTENSIONS and path.stem != "metadata" for path in folder.paths)


def _local_items(request: Request, layout: Layout) -> list[Item[Recording]]:
    """Reads a folder as audio files if it has any, and otherwise as a table."""
    path = demo.folder(layout, request.purpose) if request.location == "demo" else request.path
    if path.is_file() and path.suffix in TABLE_FORMATS:
        return group_rows(load_table(request, path), layout, request, path.parent)
    folder = Folder.scan(path)
    items = group_files(folder, layout, request)
    if not items and _has_shards(folder):
        return group_rows(load_table(request, path), layout, request, path)

    if request.config:
        warn_in_main_process(f"{request.location} holds audio files, so --dataset_config is ignored for it")
    if request.columns and layout != "noise" and not any(path.name in METADATA_NAMES for path in folder.paths):
        warn_in_main_process(f"{request.location} has no table, so --columns is ignored for it")
    return items


def _hub_items(request: Request, layout: Layout, repository: Repository | None) -> list[Item[Recording]]:
    """Reads a repository as a table if it has shards, and otherwise as the same folder. No audio file is fetched."""
    if repository is None:  # `datasets` may have it in its cache, and otherwise gives the reason
        return group_rows(load_table(request, None), layout, request, Path())

    folder = repository.folder()
    if not _has_shards(folder):
        repository.fetch(str(path) for path in folder.paths if path.name in METADATA_NAMES)
        if request.config:  # repositories of audio files keep each configuration in a folder of its name
            folder = _subfolder(folder, request.config, request.location)
        if items := group_files(folder, layout, request):
            return items
    is_saved = any(marker in repository.files for marker in SAVED_MARKERS)
    if is_saved:
        repository.fetch(repository.files)
    return group_rows(load_table(request, repository.root if is_saved else None), layout, request, repository.root)


def _subfolder(folder: Folder, name: str, source: str) -> Folder:
    """The part of a repository that lies in the folder `name`. The configuration "default" is all of it."""
    paths = [path.relative_to(name) for path in folder.paths if path.is_relative_to(name)]
    has_audio = any(path.suffix.lower() in EXTENSIONS for path in folder.paths)
    require(paths or name == "default" or not has_audio, f"{source} holds audio files, but no folder called {name}")
    return Folder(folder.root / name, name, paths) if paths else folder


def table_items(source: str, layout: Layout, args: DataArgs, split: Split) -> list[Item[Recording]]:
    """Makes an item of each row of a Hub dataset or a table's file, named by the row's id or file if it has one."""
    request = make_request(source, args, split)
    path = request.path
    table = load_table(request, path if path.exists() else None)
    return group_rows(table, layout, request, path.parent if path.is_file() else path)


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
        warn_in_main_process(f"{source}: its test split ({len(items) - len(not_test)} items) is left for score.py")
    return not_test


def _select_by_pattern(items: list[Item[Recording]], request: Request, args: DataArgs) -> list[Item[Recording]]:
    """Applies --speaker_pattern. Among several sources, one that it matches nowhere keeps its own speakers."""
    source = request.location
    folder_name = request.path.resolve().name
    matched = apply_speaker_pattern(items, args.speaker_pattern or "", folder_name)
    if not matched:
        problem = f"--speaker_pattern matches no path in {source}, such as {folder_name}/{items[0].name}"
        require([split_source(given)[0] for given in args.dataset] != [source], problem)
        warn_in_main_process(f"{problem}, so it keeps its own speakers")
        return items
    if len(matched) < len(items):
        count = len(items) - len(matched)
        warn_in_main_process(f"{source}: {count} items are left out, because --speaker_pattern does not match them")
    return matched


def _find_in_source(source: str, layout: Layout, args: DataArgs, split: Split) -> list[Item[Recording]]:
    request = make_request(source, args, split)
    repository = None
    if request.location == "demo" or request.path.exists():
        items = _local_items(request, layout)
    else:
        require(is_hub_id(source), f"{source} does not exist: give a folder, a Hub dataset id, or demo")
        repository = Repository.find(request.location)
        items = _hub_items(request, layout, repository)
    require(items, f"{source} holds no audio files")

    items = _select_split(items, source, split)
    if args.speaker_pattern and layout != "noise":
        require(layout != "songs", "--speaker_pattern does not apply to songs")
        items = _select_by_pattern(items, request, args)
    if repository and not (isinstance(args, TrainArgs) and args.dry_run):
        repository.fetch_items(items)

    for item in items:
        item.source = source
        item.group = typed_form(item.group)
    return items


def find(sources: list[str], layout: Layout, args: DataArgs, split: Split) -> list[Item[Recording]]:
    """Lists the items in folders, files, Hub datasets or `demo`. A source with splits gives only what suits `split`."""
    return [item for source in sources for item in _find_in_source(source, layout, args, split)]
