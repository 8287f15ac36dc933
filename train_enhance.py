"""Speech enhancement: learns to remove noise from speech.

    accelerate launch train_enhance.py --dataset demo --max_minutes 2 --output_dir runs/first
    accelerate launch train_enhance.py --dataset SPEECH --noise_dataset NOISE --max_minutes 10 --output_dir runs/small
    accelerate launch train_enhance.py --preset live --dataset SPEECH --noise_dataset NOISE --output_dir runs/live
    accelerate launch train_enhance.py --preset paper --dataset VOICEBANK --output_dir runs/paper

`small` is a band-split masking network, `live` a causal one for full-band audio, and `paper` is DB-AIAT.
See docs/enhance.md for the task, and docs/code.md for what each `run.*` call does.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from simple_parsing import field as flag
from torch import Tensor, nn

from common import checkpoint, data, launch, metrics
from common.audio import SILENCE_RMS, Sound
from common.data import Batch, Example, Examples, Item
from common.errors import plain_errors, require
from common.flags import TrainArgs, require_positive, warn_if_set, without_flag
from common.metrics import Scores
from common.optim import make_optimizer
from common.run import Run
from models.bandsplit import BandSplit, BandSplitConfig
from models.dbaiat import DBAIAT, DBAIATConfig
from models.layers import power, stft
from models.live import LiveEnhancer, LiveEnhancerConfig
from tasks import parse
from tasks.degrade.chain import Chain
from tasks.enhance.data import reject_bad_pair, require_clean_only, require_pairs
from tasks.enhance.degradations import degrade_batch, degraded_example, make_chain
from tasks.enhance.inference import Enhancer, enhance
from tasks.enhance.mixing import Mixer, mix_batch
from tasks.enhance.scoring import speech_scores
from tasks.inference import device_of

TASK = "enhance"
VALID_SECONDS = 15
# Axes: B batch, T samples, N frames, F frequency bins.
LossFn = Callable[[Any, Any, Batch], Tensor]  # (model, raw_model, batch) to the loss


@dataclass
class Args(TrainArgs):
    """Speech enhancement. The defaults shown are those of the chosen preset."""

    objective: LossFn = without_flag()
    # noise to mix with --dataset on the fly; --dataset is then clean speech instead of clean and noisy pairs
    noise_dataset: list[str] = field(default_factory=list)
    # lowest and highest signal-to-noise ratio of a mixture, in dB
    snr: tuple[float, float] = flag(default=(-3.0, 20.0), metadata={"signed": True})
    speed: float = 0.12  # largest relative speed perturbation of the speech in a mixture
    babble_share: float = 0.3  # probability that a mixture's noise is babble, summed from the training speech
    coloured_share: float = 0.3  # probability that a mixture's noise is synthetic coloured noise
    clean_share: float = 0.06  # probability that a mixture has 30 dB less noise; --degrade leaves it wholly clean
    best_by: Literal["pesq", "loss"] = "pesq"  # validation score that chooses the best model: pesq or loss
    halve_after: int = 0  # halve the learning rate after this many validations without a new best; 0 never does
    stop_after: int = 0  # stop early after this many validations without a new best; 0 never does
    valid_seconds: float = VALID_SECONDS  # validate on this many seconds from the start of each file

    _: KW_ONLY
    # with --noise_dataset, also add rooms, music, hum, clicks, clipping, band limits, codecs, level changes and gaps
    degrade: bool = False
    room_dataset: list[str] = field(default_factory=list)  # measured room impulse responses, for --degrade
    room_share: float = 0.3  # with --degrade, probability that the speech is put in a measured or synthetic room
    music_dataset: list[str] = field(default_factory=list)  # recorded music to use as noise, for --degrade
    music_share: float = 0.23  # with --degrade, probability that a noise other than babble or coloured noise is music

    def check(self) -> None:
        super().check()
        require_positive(self, "valid_seconds")
        require(self.snr[0] <= self.snr[1], "--snr takes the lowest value first")
        require(self.speed < 0.5, "--speed must be under 0.5")
        require(self.babble_share + self.coloured_share <= 1, "--babble_share and --coloured_share add up to over 1")
        if self.room_dataset or self.music_dataset:
            needs = "--room_dataset and --music_dataset need --noise_dataset, and --degrade true or --preset live"
            require(self.noise_dataset and self.degrade, needs)
        if not (self.noise_dataset and self.degrade):
            warn_if_set(self, "without --noise_dataset and --degrade true", "room_share", "music_share")
        require(max(self.room_share, self.music_share) <= 1, "--room_share and --music_share must be at most 1")
        is_mono = getattr(self.model, "audio_channels", 1) == 1
        require(is_mono, "--audio_channels must be 1: an enhancer learns from mono speech, and runs on each channel")


def paired_example(item: Item, rng: np.random.Generator, samples: int) -> Example:
    """A random crop of a recorded pair, zero-padded to `samples` and divided by the whole noisy utterance's RMS."""
    unpadded_samples = min(samples, data.length(item))
    start = int(rng.integers(data.length(item) - unpadded_samples + 1))
    crop = data.part(item, start, unpadded_samples)
    rms = max(item.parts["noisy"].std, SILENCE_RMS)
    return {
        "noisy": crop.parts["noisy"].read(0, samples)[0] / rms,
        "clean": crop.parts["clean"].read(0, samples)[0] / rms,
        "samples": unpadded_samples,
    }


def mixed_example(item: Item, rng: np.random.Generator, samples: int, mixer: Mixer, finish: bool = True) -> Example:
    """A noisy and clean pair from clean speech.

    With `finish=False` it is only the crops and random parameters, which `mix_batch` mixes on the training device.
    """
    if not finish:
        return mixer.draw(item.parts["audio"], samples, rng)
    noisy, clean = mixer.mix(item.parts["audio"], samples, rng)
    return {"noisy": noisy, "clean": clean, "samples": samples}


def load_data(args: Args) -> tuple[data.Data, Callable[..., Example]]:
    """The cached audio, and the function (item, rng, samples) that makes an example from it."""
    rate = args.model.sample_rate
    if not args.noise_dataset:
        pairs = data.load(args, "pairs", rate, prepare=require_pairs, check=reject_bad_pair)
        return pairs, paired_example

    noise_items = data.find(args.noise_dataset, "noise", args, "train")
    speech = data.load(args, "speech", rate, prepare=require_clean_only)
    speech.add_extra(data.cache_items(noise_items, "Noise", rate))
    mixer = Mixer(
        noises=data.clips(speech.extra),
        talkers=data.clips(speech.train),
        snr=args.snr,
        speed=args.speed,
        babble_share=args.babble_share,
        coloured_share=args.coloured_share,
        clean_share=args.clean_share,
    )
    return speech, partial(mixed_example, mixer=mixer)


def load_data_to_degrade(args: Args) -> tuple[data.Data, Chain]:
    """The cached audio, and the degradations that make examples from it."""
    rate = args.model.sample_rate
    sources = {"Noise": args.noise_dataset, "Music": args.music_dataset, "Rooms": args.room_dataset}
    found = {title: data.find(names, "noise", args, "train") for title, names in sources.items()}
    speech = data.load(args, "speech", rate, prepare=require_clean_only)
    cached = [data.cache_items(items, title, rate) if items else [] for title, items in found.items()]
    noise, music, rooms = map(speech.add_extra, cached)
    return speech, make_chain(args, speech.train, noise, music, rooms)


def compressed_spectrum(wave: Tensor, rate: int) -> tuple[Tensor, Tensor]:
    """The STFT with its magnitude raised to the power 0.3: the magnitude, and the real and imaginary parts."""
    n_fft = 2 ** round(math.log2(0.032 * rate))  # about 32 ms
    window = F.normalize(torch.hann_window(n_fft, device=wave.device), dim=0)
    spectrum = stft(wave, window, n_fft // 2)
    energy = power(spectrum) + 1e-8
    gain = (-0.35 * energy.log()).exp()  # magnitude ** -0.7
    return energy.sqrt() * gain, torch.view_as_real(spectrum * gain)


def band_split_loss(model: nn.Module, raw_model: BandSplit, batch: Batch) -> Tensor:
    """The loss of `small`: errors of the compressed magnitude, the compressed complex spectrum and the waveform."""
    clean = batch["clean"]  # (B, T)
    estimate = model(batch["noisy"][:, None])[:, 0, 0]  # the network has axes for sources and channels
    magnitude, spectrum = compressed_spectrum(estimate, raw_model.config.sample_rate)
    clean_magnitude, clean_spectrum = compressed_spectrum(clean, raw_model.config.sample_rate)

    excess = magnitude - clean_magnitude
    magnitude_loss = excess.square().mean()
    residual_noise_loss = excess.relu().square().mean()  # noise left in is more audible than speech taken out
    complex_loss = F.mse_loss(spectrum, clean_spectrum)
    waveform_loss = ((estimate - clean).square().mean(-1) / 1e-3 + 1).log10().mean()
    return 0.8 * magnitude_loss + 0.5 * residual_noise_loss + 0.4 * complex_loss + 0.01 * waveform_loss


def full_band_spectrum(wave: Tensor, rate: int) -> tuple[Tensor, Tensor, Tensor]:
    """`compressed_spectrum` up to 8 kHz, and then the compressed magnitude of each 500 Hz band above that."""
    n_fft = 2 * round(0.016 * rate)  # 32 ms, which puts 256 bins below 8 kHz
    window = F.normalize(torch.hann_window(n_fft, device=wave.device), dim=0) * (rate / 16000) ** 0.5
    spectrum = torch.view_as_real(stft(wave, window, n_fft // 2))
    low, high = spectrum.split([256, n_fft // 2 + 1 - 256], 2)

    real, imaginary = low.unbind(-1)
    energy = real.square() + imaginary.square() + 1e-8
    gain = (-0.35 * energy.log()).exp()  # magnitude ** -0.7
    high_energy = 2 * F.avg_pool1d(high.flatten(2).square(), kernel_size=32, ceil_mode=True) + 1e-8
    return energy.sqrt() * gain, torch.stack([real, imaginary]) * gain, high_energy**0.15


def full_band_loss(model: nn.Module, raw_model: LiveEnhancer, batch: Batch) -> Tensor:
    """The loss of `live`: errors of the compressed spectrum up to 8 kHz, of its envelope above, and of the waveform."""
    level = batch.get("level", 1.0)  # dividing by it makes a passage that was turned down count in full
    clean = batch["clean"] / level  # (B, T)
    enhanced = model(batch["noisy"][:, None])[:, 0, 0] / level
    magnitude, spectrum, treble = full_band_spectrum(enhanced, raw_model.config.sample_rate)
    clean_magnitude, clean_spectrum, clean_treble = full_band_spectrum(clean, raw_model.config.sample_rate)

    spectral_loss = 0.8 * F.mse_loss(magnitude, clean_magnitude) + 0.4 * F.mse_loss(spectrum, clean_spectrum)
    treble_loss = F.mse_loss(treble, clean_treble)
    waveform_loss = ((enhanced - clean).square().mean(-1) / 1e-3 + 1).log10().mean()
    return spectral_loss + 0.3 * treble_loss + 0.01 * waveform_loss


def complex_and_magnitude_loss(model: nn.Module, raw_model: DBAIAT, batch: Batch) -> Tensor:
    """The loss of `paper`: the MSE of the compressed complex spectrum and of its magnitude, without padded frames."""
    noisy = torch.view_as_real(raw_model.spectrum(batch["noisy"]))  # (B, N, F, 2)
    clean = torch.view_as_real(raw_model.spectrum(batch["clean"]))
    frame_mask = raw_model.valid_frames(batch["samples"], noisy.shape[1])  # (B, N), false in the padding
    estimate = model(noisy, frame_mask)

    magnitude = (estimate.square().sum(-1) + 1e-12).sqrt()
    clean_magnitude = (clean.square().sum(-1) + 1e-12).sqrt()
    complex_error = (estimate - clean).square().mean((2, 3))
    magnitude_error = (magnitude - clean_magnitude).square().mean(2)
    error = 0.5 * complex_error + 0.5 * magnitude_error
    return (error * frame_mask).sum() / frame_mask.sum()


PRESETS = {
    "small": Args(
        network=BandSplit,
        model=BandSplitConfig(),
        objective=band_split_loss,
        max_steps=20_000,
        segment_seconds=1.536,
        learning_rate=6e-3,
        weight_decay=0.1,
        balance=0.7,
    ),
    "paper": Args(
        network=DBAIAT,
        model=DBAIATConfig(chunk_seconds=10.0),  # as in the authors' demo
        objective=complex_and_magnitude_loss,
        max_steps=214_000,  # 80 epochs of VoiceBank at the published batch of 4
        batch_size=2,
        gradient_accumulation_steps=2,
        segment_seconds=3.0,
        optimizer="adam",
        learning_rate=5e-4,
        betas=(0.9, 0.999),
        weight_decay=1e-7,
        warmup_steps=0,
        decay_share=0,
        clip_norm=0,
        eval_every=2675,
        max_eval_files=1000,
        halve_after=3,
        stop_after=5,
    ),
    "live": Args(
        network=LiveEnhancer,
        model=LiveEnhancerConfig(),
        objective=full_band_loss,
        max_steps=50_000,
        segment_seconds=2.4,
        learning_rate=3e-3,
        weight_decay=0.1,
        degrade=True,
        snr=(-3.0, 25.0),
        speed=0.15,
        babble_share=0.13,
        coloured_share=0.14,
        clean_share=0.1,
    ),
}


@dataclass
class Plateau:
    """Halves the learning rate when validation stops improving, and is saved with the run.

    It counts validations since the best one. Counting since the previous one would miss an oscillating run.
    """

    best: float = math.inf  # the lowest validation error so far
    stale: int = 0  # validations since then
    rate_factor: float = 1.0  # multiplies the learning rate

    def update(self, error: float, halve_after: int) -> None:
        if math.isnan(error):
            return
        if error < self.best:
            self.best = error
            self.stale = 0
            return
        self.stale += 1
        if halve_after and self.stale % halve_after == 0:
            self.rate_factor /= 2

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


@torch.no_grad()
def validate(raw_model: Enhancer, examples: list[Example], args: Args) -> tuple[Scores, dict[str, Sound]]:
    """Mean PESQ, SI-SDR and loss over whole utterances, and the first one's audio for the report."""
    rate = raw_model.config.sample_rate

    def denoise(example: Example) -> np.ndarray:
        return enhance(raw_model, Sound.of(example["noisy"], rate)).read()[0]  # as infer.py does it

    def score(example: Example) -> Scores:
        scores = speech_scores(example["clean"], denoise(example), rate, full=False)
        batch = {name: torch.as_tensor(value, device=device_of(raw_model))[None] for name, value in example.items()}
        scores["loss"] = args.objective(raw_model, raw_model, batch).item()
        return scores

    raw_model.eval()
    scores = metrics.score_all(examples, score)  # shares the examples among the processes, and averages
    samples = {
        "noisy": Sound.of(examples[0]["noisy"], rate),
        "enhanced": Sound.of(denoise(examples[0]), rate),
        "clean": Sound.of(examples[0]["clean"], rate),
    }
    raw_model.train()
    return scores, samples


def main(args: Args) -> None:
    accelerator = launch.start(args)
    rate = args.model.sample_rate

    # Model.
    raw_model = checkpoint.build(args.network, args.model)
    if args.init_from:
        checkpoint.load_weights(raw_model, checkpoint.read_weights(args.init_from), args.init_from)

    # Data. Each validation example has a fixed seed, so that it is the same mixture every time.
    make_example: Callable[..., Example]
    mix: Callable[[Batch, int, int], Batch] = mix_batch
    if args.noise_dataset and args.degrade:
        audio, chain = load_data_to_degrade(args)
        make_example = partial(degraded_example, chain=chain)
        mix = partial(degrade_batch, chain=chain)
    else:
        audio, make_example = load_data(args)
    make_train_example = partial(make_example, samples=args.segment_samples)
    if args.noise_dataset:
        make_train_example = partial(make_train_example, finish=False)  # the loop mixes whole batches
    examples = Examples(audio.train, make_train_example, args)
    valid_examples = [
        make_example(item, np.random.default_rng(index), data.length(item))
        for index, item in enumerate(data.first_seconds(audio.valid, args.valid_seconds))
    ]

    # The baseline is the noisy input's own scores.
    baseline = metrics.score_all(
        valid_examples, lambda pair: speech_scores(pair["clean"], pair["noisy"], rate, full=False)
    )
    best_by = args.best_by
    if best_by == "pesq" and math.isnan(baseline["pesq"]):
        accelerator.print("PESQ cannot score any validation file, so the best model is chosen by loss.")
        best_by = "loss"

    # Call `model` for the forward pass, since it synchronises gradients between processes.
    # `raw_model` is only for attributes and for methods other than `forward`.
    optimizer = make_optimizer(args, {"params": raw_model.parameters()})
    model, optimizer = accelerator.prepare(raw_model, optimizer)
    plateau = Plateau()
    # If --output_dir has a checkpoint, this restores the model and whatever is passed by keyword.
    run = Run(accelerator, args, TASK, audio, raw_model, baseline, optimizer=optimizer, plateau=plateau)
    if run.validation_changed:  # the plateau's best error is from other audio
        plateau.best = math.inf
        plateau.stale = 0

    def validate_and_keep_best() -> Scores:
        scores, samples = validate(raw_model, valid_examples, args)
        samples |= run.previews(lambda noisy: {"enhanced": enhance(raw_model, noisy)})
        run.keep_best(scores, samples, by=best_by, lowest=best_by == "loss")
        return scores

    if run.starts_fine_tuning:  # --init_from: record the scores before any fine-tuning
        validate_and_keep_best()

    for batch in run.batches(examples):  # resumes in place, and ends at the budget or on Ctrl-C or SIGTERM
        if args.noise_dataset:
            batch = mix(batch, args.segment_samples, rate)
        with accelerator.accumulate(model):
            loss = args.objective(model, raw_model, batch)  # batch: noisy and clean (B, T), samples (B,)
            accelerator.backward(loss)
        run.log(loss=loss)
        if not accelerator.sync_gradients:  # gradients are still accumulating
            continue

        run.set_rate(optimizer, plateau.rate_factor)  # the learning-rate schedule, times this factor
        grad_norm = accelerator.clip_grad_norm_(model.parameters(), args.clip_norm or math.inf)
        if run.advance(grad_norm):  # counts the step; false if the gradient is not finite
            optimizer.step()
        optimizer.zero_grad()

        if run.due(args.eval_every):
            scores = validate_and_keep_best()
            # The extra validation at a run's last step must not count, or carrying on would change the schedule.
            if run.step % args.eval_every == 0:
                error = scores["loss"] if best_by == "loss" else -scores["pesq"]
                plateau.update(error, args.halve_after)
                if args.stop_after and plateau.stale >= args.stop_after:
                    run.stop(f"{plateau.stale} validations brought no better {best_by}")
        run.save_if_due()
    run.finish()


if __name__ == "__main__":
    with plain_errors():
        main(parse(TASK, PRESETS, __doc__))
