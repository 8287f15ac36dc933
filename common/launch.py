"""Starting Accelerate with the precision and the threads that suit the machine."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from datetime import timedelta
from importlib.util import find_spec

import psutil
import torch
from accelerate import Accelerator, PartialState
from accelerate.commands.config.config_args import default_config_file
from accelerate.utils import InitProcessGroupKwargs, KwargsHandler, set_seed

from .args import TRACKERS, TrainArgs, peek_flag
from .errors import require, warn_in_main_process
from .hub import Uploader
from .run.logs import History
from .run.loop import load_monitor, usable_cores
from .run.state import require_own_folder

_M_TRIM_THRESHOLD = -1  # parameter numbers of glibc's mallopt, from malloc.h
_M_MMAP_MAX = -4


def launcher_command() -> list[str]:
    """The command line of the Accelerate launcher that started this process, or an empty list if none did."""
    ancestors = (parent.cmdline() for parent in psutil.Process().parents())
    # In a virtual environment on Windows, the parent is a python.exe that only passes its arguments on.
    command: list[str] = next((words for words in ancestors if words[1:] != sys.orig_argv[1:]), [])
    is_launcher = re.search(r"\blaunch\b|fivefold\S* train", " ".join(command))
    return command if is_launcher and "ACCELERATE_MIXED_PRECISION" in os.environ else []  # which it always exports


def launcher_precision() -> str | None:
    """The mixed precision that the user chose through Accelerate, or None if they chose none.

    `accelerate launch` always exports ACCELERATE_MIXED_PRECISION, and sets it to "no" when neither a flag nor a config
    file gives a value. So the environment cannot tell a deliberate "no" from that default, which would turn off bf16
    for everyone. Only the launcher's command line can.
    """
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if precision != "no":
        return precision

    command = launcher_command()
    has_flag = peek_flag(command, "mixed_precision")
    has_config_file = peek_flag(command, "config_file") or os.path.isfile(default_config_file)
    if command and not has_flag and not has_config_file:
        return None
    return precision


def has_bf16(device: torch.device) -> bool:
    """Whether the device computes in bfloat16 natively, rather than by emulation."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return False


def require_no_unusable_gpu() -> None:
    """Refuses to fall back to the CPU on a machine with an NVIDIA GPU, unless the user has hidden the GPU."""
    if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        cards = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
        require(
            not re.search(r"GPU \d|version mismatch", cards),  # the second is a driver that was updated while loaded
            f"torch {torch.__version__} cannot use this machine's NVIDIA GPU: install torch and torchaudio from "
            "pytorch.org for the CUDA version that nvidia-smi shows, or set CUDA_VISIBLE_DEVICES=-1 to use the CPU",
        )


def keep_freed_memory() -> None:
    """Makes glibc's allocator keep freed memory for reuse.

    By default it returns each large tensor to the system, and a CPU step spends up to a fifth of its time on page
    faults.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)  # allocate even large blocks on the heap
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never shrink the heap


def start(args: TrainArgs, *handlers: KwargsHandler) -> Accelerator:
    """Creates the `Accelerator`, sets the thread count, and seeds the global random generators.

    The precision is the script's --mixed_precision, else the launcher's, else what --auto_bf16 gives.
    `handlers` are Accelerate's `kwargs_handlers`, such as options for DDP.
    """
    require_own_folder(args.output_dir, args)
    use_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")
    # The process group starts here, so `Accelerator` would get its options too late.
    group_options = {"timeout": timedelta(minutes=args.ddp_timeout_minutes)}
    for handler in handlers:
        if isinstance(handler, InitProcessGroupKwargs):
            group_options |= handler.to_kwargs()
    device = PartialState(cpu=use_cpu, **group_options).device
    if device.type == "cpu" and not use_cpu:
        require_no_unusable_gpu()
    precision = args.mixed_precision or launcher_precision()
    if not precision:
        precision = "bf16" if args.auto_bf16 and has_bf16(device) else "no"
    require(precision != "fp16" or device.type != "cpu", "--mixed_precision fp16 needs a GPU: use bf16 or no")
    trackers = [name for name in TRACKERS if name in args.report_to]
    for name in trackers:  # Accelerate would silently leave out one that is not installed
        require(find_spec(name), f"--report_to {name} needs `pip install {name}`; --report_to alone turns it off")
    accelerator = Accelerator(
        mixed_precision=precision,
        gradient_accumulation_steps=args.gradient_accumulation_steps,
        dynamo_backend="inductor" if args.compile else None,
        kwargs_handlers=list(handlers),
        log_with=trackers or None,
    )
    if args.push_to_hub and accelerator.is_main_process and not args.dry_run:  # refuses before the audio is cached
        history = History.read(args.output_dir, args.resume_from, args.init_from)
        Uploader(args, history.id, history.base_model, history.base_commit, history.step)
    launcher_waits = accelerator.num_processes > 1 and "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in os.environ
    if args.push_to_hub and launcher_command() and not launcher_waits:
        remedy = "start one process with `python`, and several with TORCH_ELASTIC_SHUTDOWN_TIMEOUT=1800"
        warn_in_main_process(f"after Ctrl-C or SIGTERM, the launcher would cut the last upload short: {remedy}")
    # `accelerate launch` asks for one thread, but audio is analysed and scored on the CPU even beside a GPU.
    cores_per_process = len(usable_cores()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    torch.set_num_threads(args.num_threads or max(1, cores_per_process))
    if device.type == "cpu":
        keep_freed_memory()
        load_monitor(torch.get_num_threads())  # from now on, threads spin less whenever other programs are busy
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # allows TF32
    set_seed(args.seed)
    accelerator.print(
        f"Processes: {accelerator.num_processes}, device: {device.type}, "
        f"threads: {torch.get_num_threads()}, mixed precision: {precision}"
    )
    return accelerator
