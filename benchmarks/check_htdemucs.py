"""Times HTDemucs on a CPU beside the demucs package, with the same weights, audio and overlap, and without shifts.

    python -m benchmarks.check_htdemucs
    python -m benchmarks.check_htdemucs --checkpoint htdemucs --recording song.flac

It also measures how far the stems in bf16 are from those in fp32. Times are processor time, so run it on one thread.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.audio import Sound, open_sound
from common.errors import as_user_error, plain_errors, require
from common.flags import Parser, require_positive
from common.launch import has_bf16
from common.metrics.waveform import ratio_db
from models.htdemucs import HTDemucs, HTDemucsConfig
from tasks.loading import load_checkpoint
from tasks.separate.inference import separate

from .__main__ import machine
from .scripts import clip

OVERLAP = 0.25  # the default on both sides


@dataclass
class Args:
    """The comparison."""

    checkpoint: str | None = None  # an HTDemucs model (default: the released size, with random weights)
    recording: Path | None = None  # the song whose start is separated (default: a synthetic one)
    chunks: int = 2  # number of chunks to separate; the audio's length is such that both sides need this many
    rounds: int = 5  # number of times that each side is timed, in turn; the median counts
    threads: int = 1  # number of CPU threads, for both sides


def build_peer(model: HTDemucs) -> Any:
    """The demucs package's network, with the weights of ours."""
    with as_user_error("the demucs package is needed: pip install -r benchmarks/requirements.txt"):
        from demucs.htdemucs import HTDemucs as PeerHTDemucs

    config = model.config
    peer = PeerHTDemucs(
        list(config.sources),
        audio_channels=config.audio_channels,
        channels=config.width,
        bottom_channels=config.transformer_width,
        t_layers=config.depth,
        dconv_mode=3,
        samplerate=config.sample_rate,
        segment=Fraction(config.chunk_samples, config.sample_rate),
    )
    peer.load_state_dict(model.state_dict())
    return peer.eval()


def read_mixture(config: HTDemucsConfig, args: Args) -> np.ndarray:
    """Audio (channels, samples) that is a whole number of hops long, at unit RMS."""
    hop = config.chunk_samples - int(OVERLAP * config.chunk_samples)
    samples = args.chunks * hop
    seconds = samples / config.sample_rate
    sound = open_sound(args.recording) if args.recording else clip("separate", seconds + 1)
    mixture = sound.to(config.sample_rate, config.audio_channels).read()[:, :samples]
    require(mixture.shape[1] == samples, f"--recording must last {seconds:.1f} s for {args.chunks} chunks")
    return mixture / mixture.std()


def time_in_turn(systems: dict[str, Callable[[], Any]], rounds: int) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """Each system's processor time in every round, and its result."""
    times: dict[str, list[float]] = {name: [] for name in systems}
    results = {}
    for _ in range(rounds):
        for name, work in systems.items():
            start = time.process_time()
            results[name] = work()
            times[name].append(time.process_time() - start)
    return times, results


@torch.no_grad()
def main(args: Args) -> None:
    require_positive(args, "rounds", "threads")
    require(args.chunks >= 2, "--chunks must be at least 2")
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    model: Any = load_checkpoint(args.checkpoint, "cpu")[0] if args.checkpoint else HTDemucs(HTDemucsConfig()).eval()
    require(isinstance(model, HTDemucs), f"--checkpoint {args.checkpoint} is not a single HTDemucs")
    peer = build_peer(model)
    from demucs.apply import apply_model

    mixture = read_mixture(model.config, args)
    sound = Sound.of(mixture, model.config.sample_rate)
    seconds = mixture.shape[1] / sound.rate
    print(machine(args.threads))

    # Compare the bare networks on one chunk, which also warms both up before they are timed.
    batch = torch.from_numpy(mixture)[None]
    chunk = batch[..., : model.config.chunk_samples]
    expected = peer(chunk).numpy()
    print(f"The two networks agree to {ratio_db(expected, expected - model.infer(chunk).numpy()):.0f} dB.")

    systems = {
        "demucs": lambda: apply_model(peer, batch, shifts=0, overlap=OVERLAP),
        "fp32": lambda: separate(model, sound, overlap=OVERLAP).read(),
    }
    if has_bf16(torch.device("cpu")):
        systems["bf16"] = lambda: separate(model, sound, overlap=OVERLAP, bf16=True).read()
    times, results = time_in_turn(systems, args.rounds)

    for name, own_times in times.items():
        median = statistics.median(own_times)
        spread = f"{min(own_times):.2f} to {max(own_times):.2f}"
        # The ratio is taken within each round, because a machine's speed drifts.
        speed_up = statistics.median(theirs / own for theirs, own in zip(times["demucs"], own_times, strict=True))
        print(f"{name}: {median:.2f} s ({spread}) for {seconds:.1f} s of audio, {speed_up:.2f} times demucs' speed")
    if "bf16" in results:
        sources = model.config.sources
        exact_stems = np.split(results["fp32"], len(sources))
        errors = np.split(results["fp32"] - results["bf16"], len(sources))
        for source, stem, error in zip(sources, exact_stems, errors, strict=True):
            print(f"{source} in bf16 agrees with fp32 to {ratio_db(stem, error):.1f} dB.")


if __name__ == "__main__":
    with plain_errors():
        parser = Parser(__doc__)
        parser.add_arguments(Args, dest="args")
        main(parser.parse_args().args)
