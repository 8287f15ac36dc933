"""The optional parts of Demucs' solver, with their flags: the SVD penalty, quantisation and the test set."""

import random
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, metrics
from common.args import require_positive, warn_if_set
from common.audio import Sound, write
from common.data import Item
from common.errors import require
from common.optim import using_weights
from common.run import Run
from common.run.logs import History
from common.run.state import stored_part
from tasks.separate.data import SongArgs
from tasks.separate.quantise import MEGABYTE, Quantiser
from tasks.separate.scoring import museval_medians, song_scores
from tasks.separate.validation import separate_song

_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, *_TRANSPOSED_CONVOLUTIONS)
# Ways to find the top singular vector: randomised SVD, power iteration, or a full eigendecomposition.
SvdMethod = Literal["lowrank", "power", "exact"]


@dataclass(kw_only=True)
class SolverArgs(SongArgs):
    """The flags of this file, on top of those of the songs and their augmentation."""

    svd_penalty: float = 0.0  # weight of the penalty on each large weight matrix's squared top singular value
    svd_method: Literal["lowrank", "power"] = "lowrank"  # lowrank (randomised SVD) or power (power iteration)
    svd_share: float = 1.0  # probability of applying the SVD penalty in a step; its weight is rescaled to match
    svd_min_mb: float = 1.0  # tensors under this size in MB are exempt from the SVD penalty
    svd_convolutions_only: bool = False  # apply the SVD penalty only to convolutions
    diffq: float = 0.0  # DiffQ's penalty per MB of model size; above 0, bit widths are learned (try 1e-4 or 3e-4)
    diffq_rate: float = 1e-3  # learning rate of DiffQ's bit widths
    quantise_bits: int = 0  # quantisation-aware training at this fixed bit width, instead of DiffQ; 0 is off
    quantise_min_mb: float = 0.2  # tensors under this size in MB are not quantised
    test_every: int = 96_000  # score --test_dataset every N optimiser steps, and at the end
    test_weights: Literal["best", "latest"] = "best"  # weights that are scored on --test_dataset: best or latest
    museval: bool = False  # add museval's SDR to the last test
    save_stems: bool = False  # write the last test's stems into the run folder

    def check(self) -> None:
        super().check()
        require_positive(self, "test_every")
        require(0 < self.svd_share <= 1, "--svd_share must be above 0 and at most 1")
        require(not (self.diffq and self.quantise_bits), "choose one of --diffq and --quantise_bits")
        require(self.quantise_bits <= checkpoint.MAX_BITS, f"--quantise_bits is at most {checkpoint.MAX_BITS}")
        if not self.test_dataset:
            warn_if_set(self, "without --test_dataset", "museval", "save_stems")
        elif self.test_weights == "best":
            problem = "--test_every cannot be under --eval_every, which finds the best weights to test"
            require(self.test_every >= self.eval_every, problem)
        if self.save_stems and any(self.output_dir.glob("test/*")):
            is_own = any(entry["flags"].get("save_stems") for entry in History.read(self.output_dir).entries)
            remedy = "move that folder, or choose another --output_dir"
            require(is_own, f"{self.output_dir} has test, where --save_stems would write: {remedy}")

    def exact_svd_penalty(self, model: nn.Module) -> float:
        """The penalty without its weight or any approximation, for validation."""
        return svd_penalty(model, "exact", self.svd_min_mb, self.svd_convolutions_only).item()


def make_quantiser(model: nn.Module, args: SolverArgs) -> Quantiser | None:
    """A wrapper that runs the model with simulated quantisation, or None without --diffq or --quantise_bits."""
    if not args.diffq and not args.quantise_bits:
        return None
    quantiser = Quantiser(model, args.quantise_bits, args.quantise_min_mb)
    require(quantiser.large, "no tensor is large enough to quantise: lower --quantise_min_mb")
    return quantiser


def quantised(model: nn.Module, quantiser: Quantiser | None) -> AbstractContextManager[None]:
    """Within this context, the model's weights are rounded as they will be when it is saved."""
    return using_weights(model, quantiser.rounded() if quantiser else {})


def size_loss(run: Run, quantiser: Quantiser | None) -> Tensor | float:
    """DiffQ's weighted penalty on the size of the packed model. It logs that size."""
    if not quantiser:
        return 0.0
    megabytes = quantiser.megabytes()
    run.log(megabytes=megabytes)
    return run.args.diffq * megabytes


def svd_loss(run: Run) -> Tensor | float:
    """The weighted SVD penalty in a random --svd_share of the steps, which all processes draw alike. It logs it."""
    args: SolverArgs = run.args
    if not args.svd_penalty:
        return 0.0
    penalty: Tensor | float = 0.0
    if random.Random(f"{args.seed} {run.step}").random() < args.svd_share:
        bf16 = run.accelerator.mixed_precision == "bf16"
        penalty = svd_penalty(run.model, args.svd_method, args.svd_min_mb, args.svd_convolutions_only, bf16)
    penalty = penalty / args.svd_share  # which keeps its mean
    run.log(svd_penalty=penalty)
    return args.svd_penalty * penalty


def score_test_songs(run: Run, items: list[Item], quantiser: Quantiser | None) -> metrics.Scores:
    """Mean scores of --test_weights on the test songs. The run's last test may add museval's SDR and save the stems."""
    args: SolverArgs = run.args
    sources = run.model.config.sources
    rate = run.model.config.sample_rate

    def score(item: Item) -> metrics.Scores:
        _, stems, estimates = separate_song(run.model, item, overlap=0.25)
        true_sound = Sound.of(np.concatenate(stems), rate)
        estimated_sound = Sound.of(np.concatenate(estimates), rate)
        if run.done and args.save_stems:
            write([args.output_dir / "test" / item.name / f"{name}.wav" for name in sources], estimated_sound)
        return song_scores(sources, true_sound, estimated_sound, museval=run.done and args.museval)

    run.accelerator.wait_for_everyone()  # until the main process has written best/
    best = checkpoint.read_weights(str(args.output_dir / "best")) if args.test_weights == "best" else {}
    with quantised(run.model, quantiser), using_weights(run.model.eval(), best):
        rows = metrics.gather_scores(items, score)
    run.model.train()
    return metrics.mean_scores(rows) | museval_medians(rows)


def svd_penalty(
    model: nn.Module, method: SvdMethod, min_mb: float, convolutions_only: bool, bf16: bool = False
) -> Tensor:
    """The sum of the squared top singular values of the weights of at least `min_mb`.

    Each is flattened to a matrix with a row for each output channel.
    """
    total = torch.zeros((), device=next(model.parameters()).device)
    for module in model.modules():
        if convolutions_only and not isinstance(module, CONVOLUTIONS):
            continue
        for weight in module.parameters(recurse=False):
            if weight.ndim > 1 and weight.nbytes >= min_mb * MEGABYTE:
                outputs_first = weight.transpose(0, 1) if isinstance(module, _TRANSPOSED_CONVOLUTIONS) else weight
                total = total + top_singular_value(outputs_first.flatten(1), method, bf16) ** 2
    return total


def top_singular_value(matrix: Tensor, method: SvdMethod, bf16: bool = False) -> Tensor:
    """The spectral norm of a matrix, as a differentiable scalar.

    The top singular vectors u and v are found without autograd. The value is then u @ matrix @ v, whose gradient with
    u and v held constant is the exact one.
    """
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.detach().T if is_tall else matrix.detach()  # the left singular vector is then the shorter one
    if method == "power":
        left = torch.randn(len(wide), device=wide.device)
        for _ in range(30):
            left = wide @ F.normalize(left @ wide, dim=0)
    elif method == "lowrank":
        left = randomised_singular_vector(wide, bf16)
    else:
        left = torch.linalg.eigh(wide @ wide.T).eigenvectors[:, -1]  # several times as fast as an SVD
    left = F.normalize(left, dim=0)
    right = F.normalize(left @ wide, dim=0)

    # The vectors are swapped rather than the matrix transposed, so that the gradient has the weight's memory layout.
    if is_tall:
        return right @ matrix @ left
    return left @ matrix @ right


def randomised_singular_vector(matrix: Tensor, bf16: bool) -> Tensor:
    """The top left singular vector (rows,), not normalised, as torch.svd_lowrank finds it with q=100 and niter=4.

    `bf16` applies to the large products only. That is safe, because an error in the vector's direction reaches the
    singular value only as its square.
    """
    working = matrix.bfloat16() if bf16 else matrix

    # Subspace iteration from a random start gives a basis that nearly contains the top singular vectors.
    rank = min(100, *matrix.shape)
    sketch = working @ torch.randn(matrix.shape[1], rank, device=matrix.device).to(working.dtype)
    for _ in range(4):
        sketch = working @ F.normalize(working.T @ sketch, dim=0)
    basis = torch.linalg.qr(sketch.to(matrix.dtype)).Q  # (rows, rank)
    projected = (basis.T.to(working.dtype) @ working).to(matrix.dtype)  # (rank, columns)

    # Repeated squaring leaves only the Gram matrix's top eigenvector. It takes the place of svd_lowrank's final SVD,
    # which would make the host wait for a GPU.
    gram = projected @ projected.T  # (rank, rank)
    for _ in range(12):
        gram = F.normalize(gram, dim=(0, 1), eps=1e-30)  # type: ignore[arg-type]
        gram = gram @ gram
    return basis @ gram @ torch.randn(len(gram), device=matrix.device)


def warm_start_optimizer(model: str, optimizer: torch.optim.Optimizer) -> None:
    """Takes the moments of another run's optimiser, and keeps this one's settings."""

    def layout(state: dict[str, Any]) -> list[tuple[bool | None, int]]:
        return [(group.get("fused"), len(group["params"])) for group in state["param_groups"]]  # Muon is not fused

    saved = stored_part(model, "optimizer")
    require(saved, f"--init_optimizer: {model} does not lie in a run folder with checkpoints")
    own = optimizer.state_dict()
    mismatch = f"--init_optimizer: {model} has other sources or another optimiser"
    require(layout(saved) == layout(own), mismatch)
    shapes = [parameter.shape for group in optimizer.param_groups for parameter in group["params"]]
    for index, moments in saved["state"].items():
        require(all(tensor.ndim == 0 or tensor.shape == shapes[index] for tensor in moments.values()), mismatch)
    optimizer.load_state_dict({"state": saved["state"], "param_groups": own["param_groups"]})
