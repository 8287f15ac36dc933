"""Runs fivefold's scripts from any folder.

    fivefold infer CHECKPOINT INPUT [INPUT ...] --output_dir OUT
    fivefold score CHECKPOINT --dataset SOURCE
    fivefold train TASK --dataset SOURCE --output_dir RUN

CHECKPOINT is a run folder, a model folder, a Hub id, or a starter model: pretrained/enhance or pretrained/bwe.
TASK is enhance, separate, bwe, vqvae or svc. Options of `accelerate launch`, such as --num_processes, pass through.
Add --help to any of the three for its flags.
"""

import re
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).parent
SCRIPTS_OWN = {"--mixed_precision", "--gradient_accumulation_steps"}  # the launcher has these too


def run(script: Path, words: list[str]) -> None:
    """As `python script` would, which puts the script's own folder first."""
    sys.path.insert(0, str(ROOT))
    sys.argv = [str(script), *words]
    runpy.run_path(str(script), run_name="__main__")


def share_out(words: list[str], launcher_flags: set[str]) -> tuple[list[str], list[str]]:
    """The launcher's words and the script's. Values go where their flag went."""
    for_launcher: list[str] = []
    for_script: list[str] = []
    target = for_script
    for word in words:
        if re.match(r"--|-[a-z]", word):
            name = "--" + word.partition("=")[0][2:].replace("-", "_") if word.startswith("--") else word
            target = for_launcher if name in launcher_flags - SCRIPTS_OWN else for_script
        target.append(word)
    return for_launcher, for_script


def train(words: list[str]) -> None:
    tasks = {path.stem.removeprefix("train_"): path for path in sorted(ROOT.glob("train_*.py"))}
    if not words or words[0] not in tasks:
        raise SystemExit(f"error: fivefold train takes a task first: {', '.join(tasks)}")
    script, words = tasks[words[0]], words[1:]
    if {"-h", "--help"} & set(words):
        return run(script, words)

    from accelerate.commands.launch import launch_command, launch_command_parser

    parser = launch_command_parser()
    vars(parser)["color"] = False  # from Python 3.14 on, the usage that is read below would hold colour codes
    for_launcher, for_script = share_out(words, set(re.findall(r"\[(--?[\w-]+)", parser.format_usage())))
    # --quiet: the script has already explained its own failure.
    launch_command(parser.parse_args([*for_launcher, "--quiet", str(script), *for_script]))


def main() -> None:
    command, *words = sys.argv[1:] or ["--help"]
    if command == "train" and words[:1] not in (["-h"], ["--help"]):
        train(words)
    elif command in ("infer", "score"):
        run(ROOT / f"{command}.py", words)
    elif command in ("-h", "--help", "train"):
        print(__doc__.strip())
    else:
        raise SystemExit(f"error: the commands are train, infer and score, not {command!r} (--help explains them)")


if __name__ == "__main__":
    main()
