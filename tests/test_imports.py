"""Released names and files as checkpoints: finding, caching, licences and refusals. The weights here are random."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchaudio
from authors import HYBRID, SOURCES, TRANSFORMER, demucs_safetensors, run_script, save_demucs_pickle, segment
from huggingface_hub import ModelCard, constants, create_repo, upload_folder
from support import ENCODER, ROOT, arguments, assert_same, hiss, infer, load, save, score, snr, weights

import train_bwe
from common import checkpoint, data
from common import hub as hub_client
from common.audio import Sound
from common.errors import UserError
from common.flags import parse
from models.convert import mdctgan
from models.htdemucs import HTDemucs, HTDemucsConfig
from models.mdctgan import MdctGAN, MdctGANConfig
from models.vqvae import HOP, SILENCE, VQVAE, WARM_UP, VQVAEConfig, mu_law
from package.api import Model
from tasks import bwe
from tasks.bwe import sinc
from tasks.bwe.inference import extend
from tasks.loading import load_checkpoint, resolve_checkpoint

SETTINGS = {"klass": TRANSFORMER, "segment": segment(8192), "t_layers": 2}
TUNING = "--segment_seconds 0.1 --valid_seconds 0.1 --batch_size 1 --ema --slow_ema --repitch_share 0 --shift_seconds 0"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache of converted models, and of downloads."""
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
    return tmp_path / "cache/fivefold"


def tiny(sources=SOURCES, transformer_width=8):
    sizes = {"width": 2, "transformer_width": transformer_width, "depth": 2, "chunk_samples": 8192}
    return HTDemucs(HTDemucsConfig(**sizes, sources=tuple(sources))).eval().requires_grad_(False)


def publish(hub, monkeypatch, hub_id, name, networks, listing=""):
    """A repository as Demucs' are: a listing, and each network in float16."""
    files = {f"{name}.yaml": f"models: [{', '.join(networks)}]\n{listing}".encode()}
    for stem, network in networks.items():
        halves = {key: tensor.half() for key, tensor in network.state_dict().items()}
        network.load_state_dict(halves)
        files[f"{stem}.safetensors"] = demucs_safetensors(halves, **SETTINGS, sources=network.config.sources)
    monkeypatch.setitem(hub.repos, hub_id, files)


@pytest.fixture
def htdemucs(hub, monkeypatch):
    network = tiny()
    publish(hub, monkeypatch, "adefossez/HTDemucs", "htdemucs", {"955717e8": network})
    return network


def test_a_name_is_fetched_and_converted_once_and_tells_its_licence(htdemucs, hub, monkeypatch, capsys):
    model, task = load_checkpoint("htdemucs", "cpu")
    assert (task, model.config) == ("separate", htdemucs.config)
    assert_same(model.state_dict(), htdemucs.state_dict())
    assert "for research only" in capsys.readouterr().err

    monkeypatch.setattr(hub_client, "download", None)  # any further download would fail
    assert resolve_checkpoint("adefossez/HTDemucs") == resolve_checkpoint("htdemucs")
    assert capsys.readouterr().err == ""


def test_a_released_id_takes_a_revision_and_is_remembered_as_the_base_model(htdemucs, hub, monkeypatch):
    publish(hub, monkeypatch, "adefossez/HTDemucs@refs/pr/1", "htdemucs", {"955717e8": tiny(sources="ab")})
    assert load_checkpoint("htdemucs", "cpu")[0].config == htdemucs.config
    assert load_checkpoint("adefossez/HTDemucs@refs/pr/1", "cpu")[0].config.sources == ("a", "b")
    assert checkpoint.hub_origin(resolve_checkpoint("htdemucs")) == "adefossez/HTDemucs"


def test_the_python_interface_takes_a_name(htdemucs):
    model = Model("htdemucs", "cpu")
    assert model.task == "separate"
    assert_same(model.network.state_dict(), htdemucs.state_dict())


def test_a_converted_folder_can_be_pushed_and_used_from_the_hub(htdemucs):
    folder = Path(resolve_checkpoint("htdemucs"))
    assert {path.name for path in folder.iterdir()} == {"README.md", "config.json", "model.safetensors"}
    card = ModelCard.load(folder / "README.md")
    assert card.data.tags == ["separate"]
    assert "from adefossez/HTDemucs" in card.text and "for research only" in card.text
    upload_folder(folder_path=folder, repo_id=create_repo("tester/converted").repo_id)
    assert_same(load_checkpoint("tester/converted", "cpu")[0].state_dict(), htdemucs.state_dict())


def test_six_sources_without_transformer_projections(hub, monkeypatch, tmp_path):
    sources = [*SOURCES, "guitar", "piano"]
    publish(hub, monkeypatch, "adefossez/HTDemucs-6s", "htdemucs_6s", {"5c90dfd2": tiny(sources, transformer_width=0)})
    infer("htdemucs_6s", save(tmp_path / "song.wav", hiss(2, 3000), 44100), "--output_dir", tmp_path)
    assert {path.stem for path in (tmp_path / "song").iterdir()} == set(sources)


def test_each_network_of_the_fine_tuned_ensemble_gives_one_stem(hub, monkeypatch, tmp_path):
    networks = {stem: tiny() for stem in ("f7e0c4bc", "00000123", "12345e67", "04573f0d")}  # two look like numbers
    listing = f"weights: {(2 * torch.eye(4)).tolist()}"
    publish(hub, monkeypatch, "adefossez/HTDemucs-ft", "htdemucs_ft", networks, listing)
    mixture = torch.randn(1, 2, 5000)
    expected = torch.stack([network.infer(mixture)[:, index] for index, network in enumerate(networks.values())], 1)
    with torch.no_grad():
        torch.testing.assert_close(load_checkpoint("htdemucs_ft", "cpu")[0].infer(mixture), expected)
    with pytest.raises(SystemExit, match="HTDemucsEnsemble, for which this script does not train"):
        run_script("separate", tmp_path / "run", "--init_from htdemucs_ft")


def test_a_cover_takes_a_name_as_its_separator(htdemucs, tmp_path):
    song = save(tmp_path / "song.wav", hiss(2, 20_000), 44100)
    infer("htdemucs", song, "--output_dir", tmp_path / "stems")
    flags = ["--speaker", "alto", "--content_model", ENCODER, "--separator", "htdemucs", "--keep_parts", "--gate", 0]
    infer(ROOT / "tests/fixtures/singer", song, *flags, "--output_dir", tmp_path / "out")
    separated, _ = load(tmp_path / "out/song/original_vocals.wav")
    np.testing.assert_allclose(separated, load(tmp_path / "stems/song/vocals.wav")[0], atol=1e-6)


def test_score_takes_a_name_and_a_folder_as_published(htdemucs, hub, tmp_path):
    for seed, source in enumerate(SOURCES):
        save(tmp_path / f"songs/one/{source}.wav", hiss(2, 4000, seed=seed), 44100)
    (tmp_path / "repository").mkdir()
    for name, content in hub.repos["adefossez/HTDemucs"].items():
        (tmp_path / "repository" / name).write_bytes(content)
    by_name = score("htdemucs", tmp_path / "songs", tmp_path)["model"]
    assert np.isfinite(by_name["nsdr"])
    assert score(tmp_path / "repository", tmp_path / "songs", tmp_path)["model"] == by_name


def test_the_licence_stays_with_models_that_are_fine_tuned(htdemucs, short_sets, tmp_path, capsys):
    flags = f"--dataset {short_sets / 'songs'} {TUNING} --max_steps 1 --learning_rate 1e-9"
    first = run_script("separate", tmp_path / "first", f"{flags} --init_from htdemucs")
    assert "reused: drums, vocals; dropped: bass, other" in capsys.readouterr().out
    key = "tdecoder.3.conv_tr.bias"
    assert_same(weights(first)[key], htdemucs.state_dict()[key][[0, 1, 6, 7]], atol=1e-6)

    second = run_script("separate", tmp_path / "second", f"{flags} --init_from {first}")
    sizes = "--preset htdemucs --width 2 --transformer_width 8 --depth 2"
    run_script("separate", second, f"{flags} {sizes} --max_steps 2")  # resumed without its --init_from
    scratch = run_script("separate", tmp_path / "scratch", f"{flags} {sizes}")
    cards = [(run / "last/README.md").read_text() for run in (first, second, scratch)]
    assert ["for research only" in card for card in cards] == [True, True, False]


def test_a_changed_file_is_converted_again(tmp_path):
    file = tmp_path / "mine.th"
    for network in (tiny(), tiny()):
        save_demucs_pickle(file, network.state_dict(), **SETTINGS)
        assert_same(load_checkpoint(str(file), "cpu")[0].state_dict(), network.state_dict())


def test_a_local_folder_goes_before_a_name_and_a_model_before_a_listing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(__file__).parent / "fixtures/band_split", "htdemucs/best")
    Path("htdemucs/htdemucs.yaml").write_text("preset: htdemucs")
    assert load_checkpoint("htdemucs", "cpu")[1] == "enhance"


def test_a_name_that_cannot_be_fetched_leaves_nothing_behind(hub, cache):
    with pytest.raises(UserError, match=r"adefossez/Demucs-hdemucs_mmi .* could be fetched"):
        resolve_checkpoint("hdemucs_mmi")
    assert not [path for path in cache.iterdir() if path.is_dir()]


@pytest.mark.parametrize("zipped", [True, False])
def test_no_file_runs_code(tmp_path, zipped):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"klass": Touch(), "kwargs": {}, "state": {}}, tmp_path / "a.th", _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match="no model at"):
        resolve_checkpoint(str(tmp_path / "a.th"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"t_heads": 4}, "t_heads=4, and only 8"),
        ({"cac": False}, "cac=False"),
        ({"klass": HYBRID, "hybrid_old": True}, "hybrid_old=True"),
        ({"klass": HYBRID, "multi_freqs": [0.1]}, "multi_freqs"),
        ({"klass": "demucs.demucs.Demucs"}, "holds a demucs.demucs.Demucs"),
        ({"header": {"structure": "{}"}}, "quantised"),
        ({"t_layers": 3}, r"do not fit the model: crosstransformer\.layers\.2\.\S+ is absent there"),
        ({"sources": 4}, "not laid out as"),
        ({"segment": 1e9}, "chunk_samples must be between"),
    ],
)
def test_an_unsupported_demucs_is_refused_with_the_reason(tmp_path, cache, changes, message):
    (tmp_path / "a.safetensors").write_bytes(demucs_safetensors(tiny().state_dict(), **SETTINGS | changes))
    with pytest.raises(UserError, match=message):
        resolve_checkpoint(str(tmp_path / "a.safetensors"))
    assert not list(cache.rglob("model.safetensors"))


ONE = torch.ones(1)
VITS = {"iteration": 1, "learning_rate": 1e-4, "optimizer": None}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("G_0.pth", VITS | {"model": {"dec_harm.postnet.weight": ONE}}, "so-vits-svc 4.0-v2 generator, which would"),
        ("G_0.pth", VITS | {"model": {"dec.conv_pre.weight": ONE}}, "4.0 or 4.1.* different network"),
        ("D_0.pth", VITS | {"model": {"discriminators.0.convs.0.bias": ONE}}, "discriminators of so-vits-svc"),
        ("a.pth.tar", {"dual_trans.k1": ONE}, "single-branch"),
        ("a.pth.tar", {"aia_trans_merge.k1": ONE}, "lacks 'aham.k3'"),
        ("latest_net_D.pth", {"scale0_layer0.0.weight": ONE}, "give latest_net_G.pth"),
        ("a.pt", {"weight": ONE}, "not a checkpoint of Demucs, DB-AIAT"),
        ("a.pt", [ONE], "no dictionary"),
        ("a.th", b"PK cut short", "damaged"),
        ("a.th", b"", "damaged"),
        ("a.safetensors", b"cut short", "damaged"),
        ("a.yaml", b"preset: paper", "not a YAML file that lists"),
        ("a.yaml", b"models: [../absent]", "no ../absent.safetensors"),
    ],
)
def test_any_other_file_is_told_apart(tmp_path, name, content, message):
    file = tmp_path / name
    if isinstance(content, bytes):
        file.write_bytes(content)
    else:
        torch.save(content, file)
    with pytest.raises(UserError, match=message):
        resolve_checkpoint(str(file))


def test_a_singing_run_cannot_start_from_so_vits_svc(tmp_path):
    torch.save(VITS | {"model": {"dec_harm.postnet.weight": ONE}}, tmp_path / "G_0.pth")
    with pytest.raises(SystemExit, match=r"so-vits-svc 4\.0-v2"):
        run_script("svc", tmp_path / "run", f"--init_from {tmp_path / 'G_0.pth'}")


@pytest.fixture
def generator(tmp_path):
    """A tiny mdctGAN under the authors' keys. The vectors test the keys themselves."""
    ours = MdctGAN(MdctGANConfig(width=1, head_width=2)).state_dict()
    file = tmp_path / "tiny_3x/generator.pth"
    file.parent.mkdir()
    torch.save(mdctgan.rename(ours, {new: old for old, new in mdctgan._GENERATOR.items()}), file)
    return file


def test_mdctgans_input_rate_comes_from_its_folder(generator, hub, monkeypatch, tmp_path):
    def input_rate(name):
        return checkpoint.read_config(resolve_checkpoint(name))["settings"]["input_rate"]

    assert input_rate(str(generator)) == 16000
    with pytest.raises(UserError, match="must end in _2x, _3x"):
        input_rate(shutil.copy(generator, tmp_path))

    inner = generator.parent / "mine_2x/inner"
    inner.mkdir(parents=True)
    shutil.copy(generator, inner.parent)
    monkeypatch.chdir(inner)
    assert input_rate(f"../{generator.name}") == 24000

    folder = "vctk_fintune_G4A3L3_56ngf_6x"
    monkeypatch.setitem(hub.repos, "neoncloud/mdctGAN", {f"{folder}/latest_net_G.pth": generator.read_bytes()})
    assert input_rate(f"neoncloud/mdctGAN/{folder}") == 8000
    with pytest.raises(UserError, match=f"give .*{folder}"):
        resolve_checkpoint("neoncloud/mdctGAN")


@pytest.mark.parametrize("rate", [8000, 11025, 16000])
def test_upsampling_in_blocks_is_torchaudios(rate):
    audio = hiss(2, 3001)
    sound = Sound(rate, 2, lambda: np.split(audio, [3, 700, 701, 2500], axis=1))
    expected = torchaudio.functional.resample(torch.from_numpy(audio), rate, 48000).numpy()
    assert snr(expected, sinc.upsample(sound, 48000).read()[:, : expected.shape[1]]) > 100


@pytest.mark.parametrize(("rate", "samples"), [(16000, 1), (22050, 2205), (8000, 801)])
def test_the_authors_resampler_keeps_the_duration(generator, rate, samples):
    model, _ = load_checkpoint(str(generator), "cpu")
    assert extend(model, Sound.of(hiss(2, samples), rate), 4000).read().shape == (2, samples * 48000 // rate)


def test_fine_tuning_mdctgan_makes_its_inputs_as_the_authors_do(generator):
    words = f"--dataset demo --output_dir run --init_from {generator} --segment_seconds 0.1".split()
    args = parse("bwe", train_bwe.PRESETS, None, words, resolve_checkpoint)
    item = data.load(arguments("bwe", "run"), "speech", 48000).train[0]
    example = bwe.draw_example(item, np.random.default_rng(0), args)
    batch = bwe.make_pairs(torch.utils.data.default_collate([example]), args)
    resample = torchaudio.functional.resample
    torch.testing.assert_close(batch["narrow"], resample(resample(batch["wide"], 48000, 16000), 16000, 48000))
    assert batch["keep"].tolist() == [8000]


def test_sampling_without_folds_is_one_autoregressive_pass():
    """Each sample must be what teacher forcing on all the earlier ones predicts, with the same noise."""
    sizes = {"width": 4, "codes": 4, "code_width": 2, "context_width": 2, "sample_width": 4, "decoder_width": 8}
    model = VQVAE(VQVAEConfig(**sizes, fold_frames=0)).eval().requires_grad_(False)
    model.codebook.sums.normal_()
    model.head[2].weight.mul_(30)  # so that the state outweighs the noise
    units = torch.randint(4, (1, 14))  # longer than a fold
    classes = mu_law(model.decode(units, 0))

    conditions = model.conditions(model.codebook.vectors[units], torch.tensor([0]))
    generator = torch.Generator().manual_seed(0)
    noise = torch.cat([model.gumbel(1, generator) for _ in range(WARM_UP + 28)])[WARM_UP * HOP :, 0]
    logits = model.teacher_forced(conditions, torch.cat([torch.tensor([[SILENCE]]), classes[:, :-1]], 1))
    assert ((logits + noise).argmax(-1) == classes).float().mean() > 0.99


@pytest.mark.parametrize("names", ['["only one"]', "{", '["a", "a"]'])
def test_a_speaker_list_that_does_not_fit_is_refused(tmp_path, names):
    codebook = {f"codebook.{key}": torch.ones(2, 2) for key in ("embedding", "ema_weight")}
    encoder = codebook | {"codebook.ema_count": torch.ones(2), "encoder.0.weight": ONE}
    keys = ("speaker_embedding.weight", "mu_embedding.weight", "rnn1.weight_hh_l0", "rnn2.weight_hh_l0")
    decoder = dict.fromkeys((*keys, "rnn2.weight_ih_l0"), torch.ones(2, 2))
    torch.save({"encoder": encoder, "decoder": decoder}, tmp_path / "model.ckpt-1.pt")
    (tmp_path / "speakers.json").write_text(names)
    with pytest.raises(UserError, match="not a JSON list of its 2 speakers"):
        resolve_checkpoint(str(tmp_path / "model.ckpt-1.pt"))


@pytest.mark.slow
def test_a_torchaudio_bundle_separates(tmp_path, monkeypatch):
    """Random weights stand where torchaudio keeps its download."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    folder = Path(torch.hub.get_dir()) / "torchaudio/models"
    folder.mkdir(parents=True)
    torch.save(torchaudio.models.hdemucs_high(SOURCES).state_dict(), folder / "hdemucs_high_trained.pt")
    song = hiss(2, 3000)
    infer("HDEMUCS_HIGH_MUSDB_PLUS", save(tmp_path / "song.wav", song, 44100), "--output_dir", tmp_path)
    assert snr(song, sum(load(tmp_path / "song" / f"{source}.wav")[0] for source in SOURCES)) > 80
    config = json.loads((Path(resolve_checkpoint("HDEMUCS_HIGH_MUSDB_PLUS")) / "config.json").read_text())
    assert "research only" in config["weights_licence"]
