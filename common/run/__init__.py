"""The run folder. The training loop itself stays in the script.

core.py     `Run`, the object that a loop talks to
state.py    the checkpoints from which a run resumes
logger.py   metrics.jsonl, TensorBoard, run.json and the copy of the script
report.py   report.html and the model card
"""

from .core import Run

__all__ = ["Run"]
