import pytest

from common.errors import UserError
from common.flags import parse
from common.launch import launcher_precision
from train_enhance import PRESETS


def flags(text):
    return parse("enhance", PRESETS, None, f"--dataset demo --output_dir run {text}".split())


def test_precedence_is_preset_then_checkpoint_then_file_then_flags(enhancer, tmp_path):
    file = tmp_path / "flags.yaml"
    file.write_bytes(b"\xef\xbb\xbfdepth: 3\r\nbands: 2\r\nlearning-rate: 1e-4\r\nsnr: [-5, 5]\r\ncompile: false\r\n")
    args = flags(f"--init_from {enhancer} --config-path {file} --bands 3")
    assert (args.model.points, args.model.width, args.model.depth, args.model.bands) == (32, 32, 3, 3)
    assert (args.learning_rate, args.snr, args.compile) == (1e-4, (-5, 5), False)
    assert PRESETS["small"].model.width == 128


def test_a_json_file_can_choose_the_preset(tmp_path):
    (tmp_path / "flags.json").write_text('{\n\t"preset": "paper", "compression": "log1p"}', encoding="utf-8-sig")
    args = flags(f"--config_path {tmp_path / 'flags.json'}")
    assert (args.network.__name__, args.model.compression) == ("DBAIAT", "log1p")


def test_a_time_budget_lifts_only_the_presets_step_limit():
    assert flags("--max-minutes 5").max_steps is None
    assert flags("--max_minutes=5 --max_steps 7").max_steps == 7


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("--batch_size 0", "batch_size"),
        ("--batch_size many", "batch.size"),
        ("--learning_rate nan", "learning_rate"),
        ("--seed -1", "seed"),
        ("--preset huge", "small, paper"),
        ("--widht 3", "widht"),
        ("--init_from tests/absent", "no model at"),
    ],
)
def test_a_bad_flag_is_named(text, named):
    with pytest.raises(UserError, match=named):
        flags(text)


def test_an_unknown_key_is_named(tmp_path):
    (tmp_path / "flags.yaml").write_text("batchsize: 3")
    with pytest.raises(UserError, match=r"flags\.yaml.*batchsize"):
        flags(f"--config_path {tmp_path / 'flags.yaml'}")


def test_a_preset_that_contradicts_the_checkpoint_is_refused(enhancer):
    with pytest.raises(UserError, match="BandSplit, for which use --preset small"):
        flags(f"--init_from {enhancer} --preset paper")


@pytest.mark.parametrize(
    ("parent", "chosen"),
    [
        ("python bin/accelerate launch train_bwe.py", None),
        ("python bin/fivefold train bwe", None),
        ("python bin/accelerate launch --mixed_precision no train_bwe.py", "no"),
        ("bash", "no"),
    ],
)
def test_a_launchers_default_precision_is_not_the_users_choice(parent, chosen, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr("psutil.Process.cmdline", lambda _: parent.split())
    assert launcher_precision() == chosen
