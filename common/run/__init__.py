"""The run folder. The training loop itself stays in the script.

core.py      `Run`, the object that a loop talks to
state.py     the checkpoints from which a run resumes
logger.py    metrics.jsonl, TensorBoard, run.json and the copy of the script
samples.py   the audio of each validation, and the snapshots that keep some of it with its model
summary.py   what report.py (report.html, drawn by figures.py) and card.py (the model card) say about a run
"""

from .core import Run
from .samples import MAX_SAMPLE_VOICES, SAMPLE_SECONDS

__all__ = ["MAX_SAMPLE_VOICES", "SAMPLE_SECONDS", "Run"]
