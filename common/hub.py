"""Uploading to and downloading from the Hugging Face Hub."""

from pathlib import Path

import huggingface_hub

from .errors import as_user_error, require


def download(model_id: str, files: list[str]) -> Path:
    """Fetches these files of a model repository into the local Hub cache, and returns the folder that holds them."""
    with as_user_error(f"{model_id} is neither a folder here nor a model that could be fetched from the Hub"):
        return Path(huggingface_hub.snapshot_download(model_id, allow_patterns=files))


def create(model_id: str, private: bool) -> str:
    """Creates a model repository unless it exists, and returns its full id.

    Called before training, so that a missing or read-only token is reported then, and not at the upload.
    """
    require(huggingface_hub.get_token(), "--push_to_hub needs a token: run `hf auth login` or set HF_TOKEN")
    with as_user_error(f"cannot create {model_id} on the Hub: check --hub_model_id and that the token may write"):
        return huggingface_hub.create_repo(model_id, private=private or None, exist_ok=True).repo_id


def upload(folder: Path, model_id: str, files: list[str]) -> None:
    """Uploads those of `files` that exist in `folder`, in one commit."""
    message = f"the upload failed, but the model is safe in {folder}: the same command retries without training"
    with as_user_error(message):
        present = [name for name in files if (folder / name).exists()]
        additions = [huggingface_hub.CommitOperationAdd(name, folder / name) for name in present]
        huggingface_hub.create_commit(model_id, additions, commit_message="Upload the best model")
