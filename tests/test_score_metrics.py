"""Known answers for the scores and statistics behind score.py."""

import itertools
import math
import os
from importlib.util import find_spec
from unittest.mock import Mock

import numpy as np
import pytest
import scipy
import torch
from support import band, hiss, load, power_spectrum, save

from common import metrics
from common.audio import Sound, resample
from common.data import Item, folder_items
from common.metrics import ratio_db
from tasks.bwe.envelope import HeldOutEnvelopes, extend_with_envelope
from tasks.bwe.scoring import bandwidth_scores
from tasks.enhance import composite
from tasks.scoring import streams
from tasks.scoring.neural import QualityEstimators, SpeakerSimilarity
from tasks.scoring.tables import excludes_zero, group_means, group_of, paired_differences
from tasks.scoring.voice import Recogniser, without_loops
from tasks.scoring.waveform import segmental_snr
from tasks.svc.scoring import buzz, unvoiced_periodicity
from tasks.vqvae.abx import Triphone, abx_error, dtw_distances, frames_of, has_triplet

HAS_EXTRA = all(map(find_spec, ("speechmos", "distillmos", "resemblyzer")))
# CI installs the extra, so there its absence is a failure.
needs_extra = pytest.mark.skipif(not HAS_EXTRA and not os.environ.get("CI"), reason="needs `make setup-metrics`")


def test_each_score_has_a_direction():
    higher = ["pesq", "nsdr_bass", "museval_sdr_median_bass", "dnsmos_bak", "similarity_target"]
    lower = ["loss_mel", "lsd_high", "cer_pooled", "similarity_source", "buzz", "abx"]
    assert [metrics.higher_is_better(name) for name in higher] == [True] * 5
    assert [metrics.higher_is_better(name) for name in lower] == [False] * 6
    assert [metrics.higher_is_better(name) for name in ("bitrate", "moss")] == [None, None]


def test_a_paired_interval_is_that_of_the_paired_t_test():
    first = np.array([1.0, 2.0, 3.0, 4.0, 9.0])
    second = first - [0.1, 0.2, 0.1, 0.3, math.nan]
    found = paired_differences([{"pesq": x, "alone": x} for x in first], [{"pesq": x} for x in second])
    low, high = scipy.stats.ttest_rel(first[:4], second[:4]).confidence_interval()
    assert found == {"pesq": pytest.approx({"mean": 0.175, "interval": (high - low) / 2, "scored": 4, "missing": 1})}
    assert excludes_zero(found["pesq"])
    assert not excludes_zero({"mean": -0.1, "interval": 0.2})
    assert not excludes_zero({"mean": 5, "interval": math.nan})


def test_groups():
    item = Item("street/p232_005.wav", "p232", {}, source="mine")
    groups = [group_of(item, by) for by in ("folder", "prefix", "speaker", "dataset")]
    assert groups == ["street", "p232", "p232", "mine"]
    rows = [{"pesq": 1.0}, {"pesq": 4.0}, {"pesq": 2.0}, {"pesq": math.nan}]
    assert group_means(["b", "a", "b", "a"], rows) == {"a": {"pesq": 4.0}, "b": {"pesq": 1.5}}


def token(phone, speaker, degrees, context=("l", "r")):
    """A triphone of one frame, a unit vector at this angle."""
    angle = math.radians(degrees)
    return Triphone("file", 0, 1, phone, context, speaker), np.array([[math.cos(angle), math.sin(angle)]])


@pytest.mark.parametrize(("angles", "error"), [((0, 90, 10, 80), 0), ((0, 90, 80, 10), 1), ((30, 30, 30, 30), 0.5)])
def test_abx_is_zero_one_or_chance(angles, error):
    labels = [("a", "ann"), ("b", "ann"), ("a", "bob"), ("b", "bob")]
    assert abx_error([token(*label, angle) for label, angle in zip(labels, angles, strict=True)]) == error


def test_abx_averages_over_contexts_then_speakers_then_phones():
    def cell(context, x_speaker, x_angles, a="a", b="b"):
        xs = [token(a, x_speaker, angle, (context, "r")) for angle in x_angles]
        return [token(a, "ann", 0, (context, "r")), token(b, "ann", 90, (context, "r")), *xs]

    tokens = cell("1", "bob", [0, 0, 0, 90]) + cell("2", "bob", [90])  # (1/4 + 1) / 2 for ann and bob
    tokens += cell("3", "cat", [0])  # 0 for ann and cat
    tokens += cell("4", "bob", [45], "c", "d")  # a tie, for another pair of phones
    assert abx_error(tokens) == pytest.approx(((0.625 + 0) / 2 + 0.5) / 2)


def test_abx_needs_two_speakers():
    tokens = [token("a", "ann", 0), token("b", "ann", 90), token("a", "ann", 5)]
    assert math.isnan(abx_error(tokens))
    assert not has_triplet([triphone for triphone, _ in tokens])
    assert has_triplet([triphone for triphone, _ in [*tokens, token("a", "bob", 0)]])


def test_dtw_finds_the_cheapest_of_all_paths():
    def paths(i, j):
        if (i, j) == (0, 0):
            return [[(0, 0)]]
        before = [cell for cell in ((i - 1, j - 1), (i - 1, j), (i, j - 1)) if min(cell) >= 0]
        return [[*path, (i, j)] for cell in before for path in paths(*cell)]

    query = hiss(4, 3)
    others = [hiss(length, 3, seed=length) for length in (1, 3, 5)]
    for other, found in zip(others, dtw_distances(query, others), strict=True):
        angles = np.arccos(1 - scipy.spatial.distance.cdist(query, other, "cosine")) / np.pi
        cheapest = min(([angles[cell] for cell in path] for path in paths(3, len(other) - 1)), key=sum)
        assert found == pytest.approx(np.mean(cheapest), abs=1e-5)
    assert dtw_distances(query, [query.repeat(3, axis=0)]) == [0]
    assert dtw_distances(np.array([1, 2]), [np.array([1, 1, 2]), np.array([1, 3])]).tolist() == [0, 0.25]


def test_a_triphone_takes_the_frames_centred_within_it():
    def frames(onset, offset):
        return frames_of(Triphone("file", onset, offset, "a", ("l", "r"), "ann"), np.arange(10), 0.02).tolist()

    assert frames(0.04, 0.1) == [2, 3, 4]
    assert frames(0.061, 0.065) == [3]


def test_buzz_is_the_periodicity_added_to_a_fricative():
    def fricative(audio):
        return Sound.of(band(audio, 44100, 5000, 16000), 44100)

    source = fricative(hiss(88200))
    pulses = fricative(np.arange(88200) % 192 == 0)  # 8 pulses a frame, of which 7 overlap at a lag of one period
    before, after = unvoiced_periodicity(source, pulses)
    assert before < 0.15
    assert after == pytest.approx(7 / 8, abs=0.01)
    assert buzz(source, pulses) == after - before
    assert buzz(source, fricative(hiss(88200, seed=1))) == pytest.approx(0, abs=0.01)
    vowel = Sound.of(np.sin(np.arange(44100) / 20), 44100)
    assert math.isnan(buzz(vowel, pulses))


def tilted_noise(seed, gain=1.0):
    """Two seconds at 48 kHz whose spectrum falls with frequency."""
    return gain * scipy.signal.lfilter([1], [1, -0.9], hiss(96000, seed=seed)).astype(np.float32) / 4


def test_the_fixed_envelope_restores_a_stationary_spectrum_at_any_level(tmp_path):
    wide = tilted_noise(0, gain=0.1)
    save(tmp_path / "ann/0.wav", wide, 48000)
    save(tmp_path / "bob/1.wav", tilted_noise(1), 48000)
    items = folder_items(tmp_path, "speech")
    envelope = HeldOutEnvelopes(items, 48000, 16000).for_item(items[0])
    extended = extend_with_envelope(Sound.of(resample(wide, 48000, 16000), 16000), envelope, 48000).read()[0]
    assert len(extended) == len(wide)
    assert ratio_db(band(wide, 48000, 0, 7000), band(wide - extended, 48000, 0, 7000)) > 40
    for low, high in itertools.pairwise([8000, 12000, 16000, 24000]):
        # The envelope is a mean of log power, which for noise lies 2.5 dB under its mean power.
        level_db = ratio_db(band(extended, 48000, low, high), band(wide, 48000, low, high))
        assert level_db == pytest.approx(-2.5, abs=0.5)


def test_the_fixed_envelope_is_never_fitted_on_the_file_that_it_scores(tmp_path):
    def envelope_of_first():
        items = folder_items(tmp_path, "speech")
        return HeldOutEnvelopes(items, 48000, 16000).for_item(items[0])

    save(tmp_path / "ann/0.wav", tilted_noise(0), 48000)
    assert envelope_of_first() is None
    save(tmp_path / "ann/1.wav", tilted_noise(1), 48000)
    from_own_speaker = envelope_of_first()
    save(tmp_path / "ann/0.wav", hiss(96000), 48000)
    assert torch.equal(envelope_of_first(), from_own_speaker)

    save(tmp_path / "bob/2.wav", tilted_noise(2), 48000)
    from_other_speaker = envelope_of_first()
    save(tmp_path / "ann/1.wav", hiss(96000), 48000)
    assert torch.equal(envelope_of_first(), from_other_speaker)


def test_streams_give_what_whole_arrays_give(monkeypatch):
    monkeypatch.setattr(streams, "_SPOOL_BYTES", 1000)
    audio = hiss(2, 150_001)
    sound = streams.spooled(Sound.of(audio, 16000))
    np.testing.assert_array_equal(sound.read(), audio)
    for found, expected in zip(streams.equal_pieces(sound, 4), np.array_split(audio, 3, axis=1), strict=True):
        np.testing.assert_array_equal(found, expected)
    whole = np.lib.stride_tricks.sliding_window_view(np.pad(audio, ((0, 0), (50, 50))), 100, axis=1)[:, ::30]
    np.testing.assert_array_equal(np.concatenate(list(streams.frames(sound, 100, 30, centred=True)), axis=1), whole)
    padded = streams.stacked([sound, Sound.of(audio[0, :10], 16000)], 20).read()
    np.testing.assert_array_equal(padded, [*audio[:, :20], np.pad(audio[0, :10], (0, 10))])


def test_streamed_bandwidth_scores_are_those_of_the_whole_file():
    wide = hiss(200_003) * np.abs(np.sin(np.arange(200_003, dtype=np.float32) / 5000))
    estimate = wide + 0.1 * hiss(200_003, seed=1)
    a, b = (np.log10(np.maximum(power_spectrum(x, np.hanning(2049)[:-1]), 1e-8)) for x in (wide, estimate))
    indices = 360 * np.arange((200_003 - 1440) // 360)[:, None] + np.arange(1440)
    window = np.hanning(1442)[1:-1]
    expected = {
        "lsd": np.sqrt(np.square(a - b).mean(1)).mean(),
        "lsd_high": np.sqrt(np.square(a - b)[:, 341:].mean(1)).mean(),
        "snr": ratio_db(wide, wide - estimate),
        "mse": np.square(wide - estimate).mean(),
        "ssnr": segmental_snr(wide[indices] * window, estimate[indices] * window).mean(),
        "pesq": metrics.pesq(resample(wide, 48000, 16000), resample(estimate, 48000, 16000)),
    }
    found = bandwidth_scores(wide, estimate, 48000, 16000)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("samples", [24_000, 24_100, 25_000])
def test_composite_scores_do_not_depend_on_the_batches(monkeypatch, samples):
    clean = hiss(samples)
    estimate = clean + np.linspace(0, 1, samples) * hiss(samples, seed=1)
    whole = composite.composite_scores(clean, estimate, 2.0)
    monkeypatch.setattr("common.audio.sound.BLOCK", 6000)
    assert composite.composite_scores(clean, estimate, 2.0) == pytest.approx(whole)


@needs_extra
@pytest.mark.slow
def test_the_quality_estimates_prefer_clean_speech(real):
    quality = QualityEstimators(["dnsmos", "mos"], torch.device("cpu"))
    clean, noisy = (load(next((real / "voicebank" / role).glob("p232_005.*")))[0] for role in ("clean", "noisy"))
    # From a separate program that runs the two networks on one window. DNSMOS's own procedure averages several.
    expected_clean = {"dnsmos": 3.429, "dnsmos_sig": 3.653, "dnsmos_bak": 4.147, "mos": 4.663}
    expected_noisy = {"dnsmos": 2.539, "dnsmos_sig": 3.562, "dnsmos_bak": 2.557, "mos": 3.176}
    assert quality(Sound.of(clean, 16000)) == pytest.approx(expected_clean, abs=0.05)
    assert quality(Sound.of(noisy, 16000)) == pytest.approx(expected_noisy, abs=0.05)
    beyond_full_scale = np.resize(30 * noisy, 160_000)
    assert math.isfinite(quality(Sound.of(beyond_full_scale, 16000))["dnsmos"])


@needs_extra
@pytest.mark.slow
def test_an_equaliser_does_not_pass_for_another_speaker(real):
    clips = {
        name: [load(path)[0][0] for path in sorted((real / "speech16k/test" / name).glob("*.flac"))]
        for name in ("bdl", "slt")
    }
    similarity = SpeakerSimilarity({"slt": clips["slt"][1:]}, torch.device("cpu"))
    source = clips["bdl"][0]
    spectra = {name: scipy.signal.welch(np.concatenate(found), nperseg=128)[1] for name, found in clips.items()}
    equaliser = scipy.signal.firwin2(129, np.linspace(0, 1, 65), np.sqrt(spectra["slt"] / spectra["bdl"]))
    equalised = similarity(source, np.convolve(source, equaliser, "same").astype(np.float32), "slt")
    genuine = similarity(source, clips["slt"][0], "slt")
    assert equalised["similarity_source"] > equalised["similarity_target"] + 0.1
    assert genuine["similarity_target"] > genuine["similarity_source"] + 0.1
    assert similarity(source, np.zeros(100, np.float32), "slt") == {"similarity_target": 0, "similarity_source": 1}


@pytest.mark.parametrize(
    ("transcript", "expected"),
    [
        ("HOLD ME " + "OH MY " * 40 + "NOW", "HOLD ME OH MY NOW"),
        ("LA LA LA LA", "LA"),
        ("N" + "O" * 200, "NO"),
        ("NO NO NO I WILL NOT", "NO NO NO I WILL NOT"),
        ("".join(f"OH {'LA ' * count}" for count in (4, 5, 6, 7)) + "END", "OH LA END"),
        ("FOR 10000 YEARS", "FOR 10000 YEARS"),
        ("1 2 " * 9, "1 2"),
        ("", ""),
    ],
)
def test_a_loop_in_a_transcript_counts_once(transcript, expected):
    assert without_loops(transcript) == expected


def test_a_recogniser_that_loops_is_stopped_and_asked_once_for_each_recording(monkeypatch):
    whisper = Mock(generate=Mock(side_effect=lambda max_new_tokens: max_new_tokens))
    whisper.to().eval.return_value = whisper
    processor = Mock(batch_decode=lambda count, **_: ["Sing, " + "la " * count])
    processor().to.return_value = {}
    parts = {
        "AutoConfig": Mock(is_encoder_decoder=True),
        "AutoProcessor": processor,
        "AutoModelForSpeechSeq2Seq": whisper,
    }
    for name, part in parts.items():
        monkeypatch.setattr(f"transformers.{name}.from_pretrained", Mock(return_value=part))

    recogniser = Recogniser("stub", torch.device("cpu"))
    assert [recogniser(hiss(40_000, seed=seed)) for seed in (0, 1, 0)] == ["SING LA"] * 3
    assert [call.kwargs["max_new_tokens"] for call in whisper.generate.call_args_list] == [42, 42]
