"""Uploading to and downloading from the Hugging Face Hub."""

from pathlib import Path

import huggingface_hub

from .errors import as_user_error, require


def download(model_id: str, files: list[str]) -> Path:
    with as_user_error(f"{model_id} is neither a folder here nor a model that could be fetched from the Hub"):
        return Path(huggingface_hub.snapshot_download(model_id, allow_patterns=files))


def create(model_id: str, private: bool) -> str:
    """Proves before training that an upload will be allowed, and returns the repository's full id."""
    require(huggingface_hub.get_token(), "--push_to_hub needs a token: run `hf auth login` or set HF_TOKEN")
    with as_user_error(f"cannot create {model_id} on the Hub: check --hub_model_id and that the token may write"):
        return huggingface_hub.create_repo(model_id, private=private or None, exist_ok=True).repo_id


def upload(folder: Path, model_id: str, files: list[str]) -> None:
    with as_user_error(
        f"the upload failed, but the model is safe in {folder}: the same command retries without training"
    ):
        present = [name for name in files if (folder / name).exists()]
        additions = [huggingface_hub.CommitOperationAdd(name, folder / name) for name in present]
        huggingface_hub.create_commit(model_id, additions, commit_message="Upload the best model")
