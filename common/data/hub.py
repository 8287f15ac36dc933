"""Listing a dataset repository on the Hugging Face Hub, and fetching only the files that are needed."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import huggingface_hub

from ..errors import as_user_error, progress
from ..files import write_text
from .folders import Folder
from .recordings import Item, Recording, from_file
from .store import cache_root

_DOWNLOAD_THREADS = 8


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
        with as_user_error(f"{self.id} could not be fetched from the Hub"):
            pool = ThreadPoolExecutor(_DOWNLOAD_THREADS)
            try:
                list(progress(pool.map(download, missing), "Fetching", total=len(missing), leave=False, delay=2))
            finally:
                pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for them all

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
            _, part = stored.origin
            label = f"{self.id}/{file}, {part}" if part else f"{self.id}/{file}"
            item.parts[role] = replace(stored, label=label, file=root / file, origin=("", label))
