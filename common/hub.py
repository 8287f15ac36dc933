"""Uploading to and downloading from the Hugging Face Hub."""

from pathlib import Path

import huggingface_hub

from .errors import as_user_error, require


def download(model_id: str, files: list[str]) -> Path:
    """Fetches these files of a model repository into the local Hub cache, and returns the folder that holds them.

    In ID@REVISION, the revision is a branch, a tag or a commit.
    """
    repository, _, revision = model_id.partition("@")
    with as_user_error(f"{model_id} is neither a folder here nor a model that could be fetched from the Hub"):
        return Path(huggingface_hub.snapshot_download(repository, revision=revision or None, allow_patterns=files))


def full_id(model_id: str) -> str:
    """USER/NAME for an id that may lack the user. It also requires a token."""
    require(huggingface_hub.get_token(), "--push_to_hub needs a token: run `hf auth login` or set HF_TOKEN")
    if "/" in model_id:
        return model_id
    with as_user_error(f"cannot create {model_id} on the Hub: check the connection and the token"):
        return f"{huggingface_hub.whoami()['name']}/{model_id}"


def require_write_access(model_id: str) -> None:
    """Refuses a read-only token, and someone else's repository."""
    remedy = "give a --hub_model_id of your own, and a token that may write"
    with as_user_error(f"cannot write to {model_id} on the Hub: {remedy}"):
        huggingface_hub.auth_check(model_id, write=True)


def create(model_id: str, private: bool | None) -> str:
    """Creates a model repository unless it exists, checks that it may be written to, and returns its full id.

    A new one is private unless `private` is False. One that exists keeps its visibility.
    """
    model_id = full_id(model_id)
    with as_user_error(f"cannot create {model_id} on the Hub: check --hub_model_id and that the token may write"):
        # For a repository that exists, this checks neither the token's rights nor `private`.
        model_id = huggingface_hub.create_repo(model_id, private=private is not False, exist_ok=True).repo_id
        is_private = huggingface_hub.model_info(model_id).private
    require_write_access(model_id)
    remedy = "make it private in its settings, or choose another --hub_model_id"
    require(is_private or not private, f"--hub_private was given, but {model_id} exists and is public: {remedy}")
    return model_id


def list_files(model_id: str) -> list[str]:
    """The paths in a model repository. There are none if it does not exist."""
    with as_user_error(f"cannot read {model_id} on the Hub"):
        return huggingface_hub.list_repo_files(model_id) if huggingface_hub.repo_exists(model_id) else []


def upload(folder: Path, model_id: str, files: list[str], message: str = "Upload the best model") -> None:
    """Uploads those of `files` that exist in `folder`, in one commit."""
    with as_user_error(f"the upload to {model_id} failed"):
        present = [name for name in files if (folder / name).exists()]
        additions = [huggingface_hub.CommitOperationAdd(name, folder / name) for name in present]
        huggingface_hub.create_commit(model_id, additions, commit_message=message)
