import json
import pickle
from unittest.mock import Mock

import numpy as np
import pytest
from huggingface_hub import ModelCard
from huggingface_hub.errors import GatedRepoError
from linear_run import train_linear
from support import ENCODER, assert_same, hiss, infer, load, rows, save, train, voice_flags, weights

from common import checkpoint
from common.errors import UserError
from common.run import state


@pytest.mark.parametrize("task", ["separate", "vqvae"])
def test_round_trip(hub, tmp_path, task):
    run = train(task, tmp_path / "run", f"--push_to_hub --hub_model_id tester/{task}")
    assert hub.repos[f"tester/{task}"] == {name: (run / "best" / name).read_bytes() for name in checkpoint.FILES}
    card = ModelCard(hub.repos[f"tester/{task}"]["README.md"].decode())
    assert card.data.tags == [task]
    assert all(text in card.text for text in (f"infer.py tester/{task} ", "synthetic", "Validation score"))

    clip, flags = save(tmp_path / "a.wav", hiss(4000)), voice_flags(task)
    infer(f"tester/{task}", clip, "--output_dir", tmp_path / "remote", *flags)
    infer(run, clip, "--output_dir", tmp_path / "local", *flags)
    remote, local = (
        [load(path)[0] for path in sorted((tmp_path / side).rglob("*.wav"))] for side in ("remote", "local")
    )
    assert remote
    np.testing.assert_array_equal(remote, local)
    tuned = train(task, tmp_path / "tuned", f"--init_from tester/{task} --max_steps 1 --learning_rate 1e-9")
    learned = {name: tensor for name, tensor in weights(run, "best").items() if name.endswith("weight")}
    assert_same({name: weights(tuned)[name] for name in learned}, learned, atol=1e-6)


@pytest.mark.parametrize(("token", "message"), [("", "needs a token"), ("expired", "cannot create")])
def test_a_missing_or_refused_token_fails_before_training(hub, tmp_path, monkeypatch, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UserError, match=message):
        train_linear(tmp_path, "--push_to_hub")
    assert not state.list_checkpoints(tmp_path)


def test_a_failed_upload_is_retried_without_training(hub, tmp_path):
    hub.refuse_commits, run = True, tmp_path / "retried"
    with pytest.raises(UserError, match="the same command retries"):
        train_linear(run, "--push_to_hub")
    hub.refuse_commits, logged = False, rows(run)
    train_linear(run, "--push_to_hub")
    assert rows(run) == logged
    assert hub.repos["tester/retried"]["model.safetensors"] == (run / "best" / "model.safetensors").read_bytes()


def test_an_unknown_id_is_a_user_error(hub):
    with pytest.raises(UserError, match="nobody/nothing is neither"):
        checkpoint.locate("nobody/nothing")


def stored(name, **settings):
    """The files of a stored model, with some of its settings changed."""
    folder = ENCODER.parent / name
    config = json.loads((folder / "config.json").read_text())
    config["settings"] |= settings
    return {"config.json": json.dumps(config).encode(), "model.safetensors": (folder / checkpoint.WEIGHTS).read_bytes()}


def test_only_a_models_own_files_are_fetched(hub):
    hub.repos["tester/extras"] = stored("band_split") | {"model.py": b"", "model.pt": b"", "../beside.txt": b"text"}
    folder = checkpoint.locate("tester/extras")
    assert {path.name for path in folder.parent.rglob("*")} == {folder.name, "config.json", "model.safetensors"}


def test_a_source_name_cannot_lead_out_of_the_output_folder(hub, tmp_path):
    hub.repos["tester/paths"] = stored("hybrid_demucs", sources=["../../outside", "b"])
    with pytest.raises(UserError, match="not file names"):
        infer("tester/paths", save(tmp_path / "a.wav", hiss(4000)), "--output_dir", tmp_path / "out")
    assert [path.name for path in tmp_path.rglob("*")] == ["a.wav"]


@pytest.mark.parametrize("kind", ["code", "pickle"])
def test_the_encoder_that_a_model_names_cannot_run_code(hub, tmp_path, kind):
    marker, config = tmp_path / "ran", json.loads((ENCODER / "config.json").read_text())

    class Touch:
        def __reduce__(self):
            return open, (str(marker), "w")

    if kind == "code":
        config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    hub.repos[f"tester/{kind}"] = {
        "config.json": json.dumps(config).encode(),
        "own.py": f"open({str(marker)!r}, 'w')".encode(),
        "pytorch_model.bin": pickle.dumps(Touch(), protocol=2),
    }
    hub.repos[f"tester/names_{kind}"] = stored("source_filter", content_model=f"tester/{kind}")
    with pytest.raises(UserError, match={"code": "custom code", "pickle": "Weights only load failed"}[kind]):
        infer(f"tester/names_{kind}", ENCODER.parent / "input.wav", "--output_dir", tmp_path, "--speaker", "alto")
    assert not marker.exists()


def test_a_gated_model_is_refused_with_the_hubs_reason_and_the_remedy(monkeypatch):
    def refuse(*_, **__):
        response = Mock(headers={})
        raise GatedRepoError("401 Client Error.\n\nRestricted.", response=response, server_message="Restricted.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(UserError, match=r"accept its terms.*hf auth login.*Restricted"):
        checkpoint.locate("tester/gated")
