"""Starting Accelerate with the precision and the threads that suit the machine."""

import ctypes
import os
import platform
import re

import psutil
import torch
from accelerate import Accelerator, PartialState
from accelerate.commands.config.config_args import default_config_file
from accelerate.utils import KwargsHandler, set_seed

from .errors import require
from .flags import TrainArgs, peek_flag


def launcher_precision() -> str | None:
    """Accelerate's own setting. Its launcher also exports "no" when nobody chose, which does not count."""
    setting = os.environ.get("ACCELERATE_MIXED_PRECISION")
    parent = psutil.Process().parent()
    words = parent.cmdline() if parent else []
    chosen = (
        peek_flag(words, "mixed_precision") or peek_flag(words, "config_file") or os.path.isfile(default_config_file)
    )
    launched = re.search(r"launch|fivefold\S* train", " ".join(words))
    return None if setting == "no" and launched and not chosen else setting


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(torch.cpu.get_capabilities().get(key) for key in ("avx512_bf16", "amx_bf16"))


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, and a step then spends up to a fifth on fresh pages."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((-4, 0), (-1, -1)):  # M_MMAP_MAX and M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(option, value)


def start(args: TrainArgs, *handlers: KwargsHandler) -> Accelerator:
    device = PartialState(cpu=os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")).device
    precision = args.mixed_precision or launcher_precision() or ("bf16" if has_bf16(device) else "no")
    require(precision != "fp16" or device.type != "cpu", "--mixed_precision fp16 needs a GPU: use bf16 or no")
    accelerator = Accelerator(
        mixed_precision=precision,
        gradient_accumulation_steps=args.gradient_accumulation_steps,
        dynamo_backend="inductor" if args.compile else None,
        kwargs_handlers=list(handlers),
    )
    # `accelerate launch` asks for one thread, which would leave all cores but one idle.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if args.num_threads or device.type == "cpu":
        torch.set_num_threads(args.num_threads or max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    if device.type == "cpu":
        keep_freed_memory()
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    set_seed(args.seed)
    accelerator.print(
        f"Processes: {accelerator.num_processes}, device: {device.type}, "
        f"threads: {torch.get_num_threads()}, mixed precision: {precision}"
    )
    return accelerator
