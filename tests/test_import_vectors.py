"""Each importer against the outputs of the authors' own code, for seeded weights in the authors' own container.

The vectors are read from FIVEFOLD_VECTORS, or else from the folder `vectors` beside FIVEFOLD_DATA.
They are not published. That folder holds seeded.py, which makes the weights, and for each model NAME.seeded.json (their
statistics), NAME.keys.json (the full-size shapes) and NAME.io.safetensors.
"""

import json
import os
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchaudio
from authors import HYBRID, SOURCES, TRANSFORMER, demucs_safetensors, run_script, save_demucs_pickle, segment
from huggingface_hub import constants
from safetensors.torch import load_file
from support import infer, load, rows, save, snr

import train_bwe
import train_enhance
from common import gan
from models import convert
from models.discriminators import BandwidthDiscriminator, WaveAndMdct
from models.vqvae import VQVAE
from tasks.loading import load_checkpoint, resolve_checkpoint

HUB_FILES = {  # for each vector: the released name, its repository, and the file in it
    "hdemucs": ("hdemucs_mmi", "adefossez/Demucs-hdemucs_mmi", "75fc33f5"),
    "htdemucs": ("htdemucs", "adefossez/HTDemucs", "955717e8"),
}
DEMUCS = {"hdemucs": {"klass": HYBRID}, "htdemucs": {"klass": TRANSFORMER, "segment": segment(12000)}}


@pytest.fixture(scope="module")
def vectors():
    data = os.environ.get("FIVEFOLD_DATA")
    folder = os.environ.get("FIVEFOLD_VECTORS") or (data and Path(data).parent / "vectors")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the originals' outputs: set FIVEFOLD_VECTORS to the folder that this file describes")
    return Path(folder)


@pytest.fixture(scope="module")
def seeded_weights(vectors):
    make = runpy.run_path(str(vectors / "seeded.py"))["seeded"]
    return lambda name: make(vectors / f"{name}.seeded.json")


def zerospeech_content(weights):
    content = {"encoder": {}, "decoder": {}, "step": 500_000}
    for key, tensor in weights.items():
        half, _, own_key = key.partition(".")
        content[half][own_key] = tensor
    return content


@pytest.fixture(scope="module")
def files(seeded_weights, tmp_path_factory):
    """The seeded weights, under the authors' file names. The two oldest are in torch's format from before 1.6."""
    folder = tmp_path_factory.mktemp("released")
    generator = folder / "vctk_fintune_G4A3L3_56ngf_3x/latest_net_G.pth"
    generator.parent.mkdir()
    found = {
        "dbaiat": folder / "vb_aia_merge_new.pth.tar",
        "mdctgan": generator,
        "vqvae": folder / "model.ckpt-500000.pt",
    }
    torch.save(seeded_weights("dbaiat"), found["dbaiat"], _use_new_zipfile_serialization=False)
    torch.save(zerospeech_content(seeded_weights("vqvae")), found["vqvae"], _use_new_zipfile_serialization=False)
    (folder / "speakers.json").write_text('["tenor", "alto", "bass"]')
    torch.save(seeded_weights("mdctgan"), generator)
    torch.save(seeded_weights("mdctgan_critic"), generator.with_name("latest_net_D.pth"))
    for name, arguments in DEMUCS.items():
        found[name] = save_demucs_pickle(folder / f"{name}-1941ce65.th", seeded_weights(name), **arguments)
    return found


def opened(name, files, vectors):
    """The imported model, and the original's inputs and outputs."""
    model, _ = load_checkpoint(str(files[name]), "cpu")
    return model.requires_grad_(False), load_file(vectors / f"{name}.io.safetensors")


def assert_agrees(expected, found, decibels=80):
    assert expected.shape == found.shape
    agreement = snr(np.asarray(expected, np.float64), np.asarray(found, np.float64))
    print(f"agreement: {agreement:.1f} dB")
    assert agreement > decibels


def test_dbaiat(files, vectors, tmp_path):
    model, io = opened("dbaiat", files, vectors)
    assert_agrees(io["spectrum_out"], model(io["spectrum_in"], torch.ones(1, 42, dtype=torch.bool)))
    batch = {"noisy": io["noisy"][:, :6400], "clean": io["clean"][:, :6400], "samples": torch.tensor([6400])}
    losses = train_enhance.dbaiat_losses(model, batch, train_enhance.PRESETS["paper"])
    assert_agrees(io["loss_first_6400"], sum(losses.values()))
    assert model.chunk_seconds == 10

    infer(files["dbaiat"], save(tmp_path / "a.wav", io["noisy"]), "--output_dir", tmp_path / "out")
    assert_agrees(io["enhanced"], load(tmp_path / "out/a.wav")[0])


def test_a_dbaiat_epoch_checkpoint_holds_the_same(files, seeded_weights, tmp_path):
    torch.save({"model_state_dict": seeded_weights("dbaiat"), "epoch": 3}, tmp_path / "epoch3.pth.tar")
    expected = convert.convert(files["dbaiat"]).weights
    torch.testing.assert_close(convert.convert(tmp_path / "epoch3.pth.tar").weights, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", DEMUCS)
def test_demucs_from_a_pickle(name, files, vectors):
    model, io = opened(name, files, vectors)
    assert_agrees(io["stems"], model.infer(io["mixture"]))
    assert model.config.sources == tuple(SOURCES)
    assert model.chunk_seconds == {"hdemucs": 44, "htdemucs": 12000 / 44100}[name]


@pytest.mark.parametrize("name", DEMUCS)
def test_demucs_from_the_hub_through_infer(name, seeded_weights, vectors, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "cache"))
    released_name, hub_id, stem = HUB_FILES[name]
    repository = {
        f"{released_name}.yaml": f"models: ['{stem}']\nsegment: {12000 / 44100}\n".encode(),
        f"{stem}.safetensors": demucs_safetensors(seeded_weights(name), **DEMUCS[name]),
    }
    monkeypatch.setitem(hub.repos, hub_id, repository)
    io = load_file(vectors / f"{name}.io.safetensors")
    mixture = io["mixture"][0].numpy()
    stems = io["stems"][0].numpy()

    # The vector is of the network alone. Around it, inference removes the file's offset, which a negated second chunk
    # cancels here, and shares out what no stem accounts for.
    song = save(tmp_path / "song.wav", np.concatenate([mixture, -mixture], 1), 44100)
    infer(released_name, song, "--output_dir", tmp_path, "--overlap", 0)
    found = np.stack([load(tmp_path / "song" / f"{source}.wav")[0][:, :12000] for source in SOURCES])
    assert_agrees(stems + (mixture - stems.sum(0)) / 4, found)


def test_mdctgan_and_its_discriminators(files, vectors, capsys):
    model, io = opened("mdctgan", files, vectors)
    assert_agrees(io["image"], model(io["narrow"], torch.tensor([8000.0])))
    image = model(io["narrow"], torch.zeros(1))
    assert_agrees(io["image_unshielded"], image)

    discriminator = BandwidthDiscriminator(["mdct"], 8)
    gan.warm_start(discriminator, resolve_checkpoint(str(files["mdctgan"])))
    assert "also starts" in capsys.readouterr().out
    real, fake = WaveAndMdct(io["wide"], model.mdct(io["wide"])), WaveAndMdct(io["wide"], image)
    with torch.no_grad():
        on_real, on_fake = discriminator(model.mdct(io["narrow"]), real, fake)
    losses = train_bwe.adversarial_losses(on_real, on_fake, train_bwe.PRESETS["paper"])
    assert_agrees(io["loss_critic"], train_bwe.discriminator_losses(on_real, on_fake).sum())
    assert_agrees(io["loss_fool"], losses["loss_mdct_adversarial"])
    assert_agrees(io["loss_features"], losses["loss_mdct_features"])


def test_mdctgan_through_infer(files, vectors, tmp_path):
    io = load_file(vectors / "mdctgan.io.safetensors")
    narrow = torchaudio.functional.resample(io["wide"], 48000, 16000)
    infer(files["mdctgan"].parent, save(tmp_path / "a.wav", narrow), "--output_dir", tmp_path / "out")
    extended, rate = load(tmp_path / "out/a.wav")
    assert (rate, extended.shape[1]) == (48000, 3 * narrow.shape[1])
    # The file is two samples longer than a chunk, so a second chunk takes over near its end.
    assert_agrees(io["extended"][:, :29000], extended[:, :29000])


def test_vqvae(files, vectors):
    model, io = opened("vqvae", files, vectors)
    assert model.config.speakers == ("alto", "bass", "tenor")
    assert_agrees(io["latents"], model.latents(io["wave"]))
    logits, classes, commitment_loss, units = model(io["wave"], io["speaker"])
    assert_agrees(io["logits_every_8th"], logits[:, ::8])
    assert torch.equal(io["classes"], classes)
    assert torch.equal(io["units"], units)
    assert_agrees(io["cross_entropy"], F.cross_entropy(logits[0], classes[0]))
    assert_agrees(io["commitment_loss"], 0.25 * commitment_loss)

    # They reflect at the ends, and we pad with zeros.
    fading_mel = io["fading_mel"].mT[:, 2:-2]
    assert_agrees(fading_mel, model.log_mel(io["fading_wave"])[:, 2:-2], decibels=50)
    fixed_floor = VQVAE(replace(model.config, relative_floor=False))
    assert snr(fading_mel.numpy(), fixed_floor.log_mel(io["fading_wave"])[:, 2:-2].numpy()) < 20


def test_vqvae_through_infer(files, vectors, tmp_path):
    """Only its units can be compared, since its audio is sampled."""
    io = load_file(vectors / "vqvae.io.safetensors")
    speech = save(tmp_path / "a.wav", io["wave"][:, VQVAE.margin : -VQVAE.margin])
    infer(files["vqvae"], speech, "--output_dir", tmp_path, "--units")
    units = list(map(int, (tmp_path / "a.txt").read_text().split()))
    # The two outermost units are made mostly from the margins, which are audio in the vector and silence around a file.
    assert units[1:-1] == io["units"][0, 1:-1].tolist()
    infer(files["vqvae"], speech, "--output_dir", tmp_path / "out", "--speaker", "bass")
    converted, _ = load(tmp_path / "out/a.wav")
    assert converted.shape == (1, 1920)
    assert converted.std() > 0


def test_a_training_step_keeps_the_imported_codebook(files, vectors, seeded_weights):
    model, io = opened("vqvae", files, vectors)
    embedding = seeded_weights("vqvae")["encoder.codebook.embedding"]
    assert_agrees(embedding, model.codebook.vectors)
    model.train()(io["wave"], io["speaker"])
    assert_agrees(embedding, model.codebook.vectors, decibels=30)


@pytest.mark.parametrize("name", ["hdemucs", "htdemucs", "vqvae", pytest.param("mdctgan", marks=pytest.mark.slow)])
def test_the_released_sizes_fit(name, vectors, tmp_path, monkeypatch):
    """Every key and shape of the full-size original, as tensors without storage. DB-AIAT's vector is full size."""
    shapes = json.loads((vectors / f"{name}.keys.json").read_text())
    with torch.device("meta"):
        weights = {key: torch.empty(shape) for key, shape in shapes.items()}
        if name in DEMUCS:
            kwargs = {"sources": SOURCES, "segment": segment(343_980)}
            weights = {"klass": DEMUCS[name]["klass"], "kwargs": kwargs, "state": weights}
        content = zerospeech_content(weights) if name == "vqvae" else weights
        monkeypatch.setattr(convert, "read_pickle", lambda file: content)
        converted = convert.convert(tmp_path / "full_3x/full.pth")
    with torch.device("meta" if name in DEMUCS else "cpu"):  # the others read values as they are built
        model = converted.network(converted.config)

    def shapes_of(tensors):
        return {key: tensor.shape for key, tensor in tensors.items()}

    assert shapes_of(converted.weights) == shapes_of(model.state_dict())
    defaults = type(converted.config)()
    changed = {key for key, value in vars(converted.config).items() if value != getattr(defaults, key)}
    assert changed <= {"chunk_seconds", "resampler", "relative_floor", "fold_frames", "speakers"}
    if name == "vqvae":
        speakers = converted.config.speakers
        assert (len(speakers), speakers[0], speakers[-3:]) == (102, "S015", ("S133", "V001", "V002"))


SEPARATION = "--segment_seconds 0.2 --valid_seconds 0.2 --batch_size 1 --ema --slow_ema --repitch_share 0"
SEPARATION += " --shift_seconds 0 --learning_rate 1e-3 --max_steps 10"
EXTENSION = "--segment_seconds 0.16 --valid_seconds 0.2 --critic_width 8 --lsd_weight 1 --max_steps 10"
FINE_TUNING = {  # the task, its data, its flags, and the loss that must fall
    "dbaiat": ("enhance", "pairs", "--segment_seconds 0.1 --valid_seconds 0.1 --batch_size 1", "valid/loss"),
    "hdemucs": ("separate", "songs", SEPARATION, "valid/loss"),
    "htdemucs": ("separate", "songs", SEPARATION, "valid/loss"),
    "mdctgan": ("bwe", "speech", EXTENSION, "valid/lsd"),
    "vqvae": ("vqvae", "speech", "--segment_seconds 0.08 --valid_seconds 0.08 --learning_rate 2e-3", "valid/loss"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FINE_TUNING)
def test_fine_tuning_lowers_the_loss(name, files, short_sets, tmp_path, capsys):
    task, layout, flags, loss = FINE_TUNING[name]
    run = run_script(task, tmp_path, f"--init_from {files[name]} --dataset {short_sets / layout} {flags}")
    losses = [row[loss] for row in rows(run, loss)]
    assert ("The critic also starts" in capsys.readouterr().out) == (name == "mdctgan")
    print(f"{loss}: {losses[0]:.4g} to {losses[-1]:.4g}")
    assert losses[-1] < 0.99 * losses[0]
    assert "fine-tuned from released weights" in (run / "best/README.md").read_text()
