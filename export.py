"""Writes one step of a causal enhancer, STFT included, as an ONNX file that runs without PyTorch.

    python export.py pretrained/enhance --output enhance.onnx

The graph takes `frame` (1, hop) and `state`, which is zeros at the start, and gives `output` and `next_state`.
docs/inference.md has a program that runs it.
"""

from dataclasses import dataclass
from pathlib import Path

from simple_parsing import field

from common.errors import plain_errors, require
from common.files import require_replaceable
from common.flags import Parser
from tasks.enhance.export import export_onnx, is_exported
from tasks.loading import load_checkpoint


@dataclass
class Args:
    """Export."""

    checkpoint: str = field(positional=True, metavar="CHECKPOINT")  # a run folder, a model folder or a Hub id
    output: Path = field(required=True)  # the .onnx file to write
    # Python file that defines the checkpoint's network, if that is your own; the file is imported, so it runs code
    network_file: Path | None = None
    int8: bool = False  # store the large layers' weights in 8 bits, for a smaller file that runs faster
    overwrite: bool = False  # replace --output even if it is not an earlier export


def main(args: Args) -> None:
    output = args.output.expanduser()
    require(output.suffix == ".onnx" and not output.is_dir(), f"--output must name a .onnx file, not {output}")
    require_replaceable([output], is_exported, args.overwrite)
    model, _ = load_checkpoint(args.checkpoint, "cpu", args.network_file)
    metadata = export_onnx(model, output, args.int8)
    print(f"Wrote {output}, for {metadata['sample_rate']} Hz. Its output lags by {metadata['delay_samples']} samples.")


def parse_args(words: list[str] | None = None) -> Args:
    parser = Parser(__doc__)
    parser.add_arguments(Args, dest="args")
    return parser.parse_args(words).args


if __name__ == "__main__":
    with plain_errors():
        main(parse_args())
