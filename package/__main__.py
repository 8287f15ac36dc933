"""Runs fivefold's scripts from any folder.

    fivefold infer CHECKPOINT INPUT [INPUT ...] --output_dir OUT
    fivefold score CHECKPOINT --dataset SOURCE
    fivefold export CHECKPOINT --output FILE.onnx
    fivefold app [CHECKPOINT ...]
    fivefold train TASK --dataset SOURCE --output_dir RUN
    fivefold copy TASK FILE

CHECKPOINT is a run folder, a model folder, a Hub id, or a starter model: pretrained/enhance, pretrained/bwe or
pretrained/svc.
TASK is enhance, separate, bwe, vqvae or svc. Options of `accelerate launch`, such as --num_processes, pass through.
`copy` writes a task's training script to FILE, for you to change and run with `python FILE`.
Add --help to infer, score, export, app or train TASK for its flags.
"""

import os
import re
import runpy
import shlex
import sys
from argparse import Namespace
from pathlib import Path

ROOT = Path(__file__).parent
SCRIPTS_OWN = {"--mixed_precision", "--gradient_accumulation_steps"}  # flags of the scripts that the launcher has too


def run(script: Path, words: list[str]) -> None:
    """Runs a script in this process, with `words` as its arguments."""
    sys.argv = [str(script), *words]
    runpy.run_path(str(script), run_name="__main__")


def split_arguments(words: list[str], launcher_flags: set[str]) -> tuple[list[str], list[str]]:
    """Splits a command line into the launcher's words and the script's. Values go where their flag went."""
    for_launcher: list[str] = []
    for_script: list[str] = []
    target = for_script
    for word in words:
        if re.match(r"--|-[a-z]", word):  # a flag, and not a negative number
            name = "--" + word.partition("=")[0][2:].replace("-", "_") if word.startswith("--") else word
            target = for_launcher if name in launcher_flags - SCRIPTS_OWN else for_script
        target.append(word)
    return for_launcher, for_script


def _training_script(command: str, words: list[str]) -> Path:
    """The script of the task that the first word names."""
    scripts = {path.stem.removeprefix("train_"): path for path in sorted(ROOT.glob("train_*.py"))}
    if not words or words[0] not in scripts:
        raise SystemExit(f"error: fivefold {command} takes a task first: {', '.join(scripts)}")
    return scripts[words[0]]


def _become_script(args: Namespace) -> None:
    """Replaces this process by the script's, in the environment that Accelerate's options describe."""
    from accelerate.commands.config import default_config_file
    from accelerate.utils import prepare_simple_launcher_cmd_env

    command, environment = prepare_simple_launcher_cmd_env(args)
    if not args.config_file and not os.path.isfile(default_config_file):
        del environment["ACCELERATE_MIXED_PRECISION"]  # the launcher's default, which would turn bf16 off
    os.execvpe(command[0], command, environment)


def train(words: list[str]) -> None:
    script = _training_script("train", words)
    words = words[1:]
    if {"-h", "--help"} & set(words):
        return run(script, words)

    from accelerate.commands import launch

    # Saving and uploading take time, and Accelerate kills one process 5 s after Ctrl-C or SIGTERM, and several 30 s.
    if os.name == "posix":
        launch.simple_launcher = _become_script
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1800")

    parser = launch.launch_command_parser()
    # Accelerate lists each flag in both spellings, and `split_arguments` wants the one with underscores.
    launcher_flags = {name for action in parser._actions for name in action.option_strings}
    for_launcher, for_script = split_arguments(words, launcher_flags)
    # --quiet: the script has already explained its own failure.
    launch.launch_command(parser.parse_args([*for_launcher, "--quiet", str(script), *for_script]))


def _copy(words: list[str]) -> None:
    """The installed scripts import `fivefold.common`, so a copy runs from any folder."""
    script = _training_script("copy", words)
    if len(words) != 2 or not words[1].endswith(".py"):
        raise SystemExit(f"error: name one Python file to write, as in: fivefold copy {words[0]} train_mine.py")
    copy = Path(words[1])
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("x", encoding="utf-8") as file:  # never over the user's own edits
            file.write(script.read_text("utf-8").replace(f"{script.name} --", f"{copy.name} --"))
    except OSError as error:
        raise SystemExit(f"error: {copy} was not written ({error.strerror}): choose another name") from None
    print(f"Wrote {copy}. Try: python {shlex.quote(str(copy))} --dataset demo --output_dir runs/mine")


def main() -> None:
    command, *words = sys.argv[1:] or ["--help"]
    asks_for_help = words[:1] in (["-h"], ["--help"])
    if command in ("infer", "score", "export", "app"):
        run(ROOT / f"{command}.py", words)
    elif command in ("-h", "--help") or (command in ("train", "copy") and asks_for_help):
        print(__doc__.strip())
    elif command == "train":
        train(words)
    elif command == "copy":
        _copy(words)
    else:
        raise SystemExit(f"error: the commands are app, copy, export, train, infer and score, not {command!r}")


if __name__ == "__main__":
    main()
