"""The run folder. The training loop itself stays in the script.

core.py      `Run`, the object that a loop talks to
resuming.py  how it opens its folder; checks.py has what it refuses
state.py     the checkpoints from which a run resumes
history.py   run.json: which flags held for which steps
logger.py    metrics.jsonl, TensorBoard and the copy of the script; trackers.py adds --report_to
folders.py   best/, last/ and the snapshots; samples.py has the audio of each validation
summary.py   what report.py (report.html, drawn by figures.py) and card.py (the model card) say about a run
uploads.py   --push_to_hub; backup.py stores and restores a checkpoint there
cores.py     sharing a CPU with other programs
"""

from .core import Run
from .samples import MAX_SAMPLE_VOICES, SAMPLE_SECONDS

__all__ = ["MAX_SAMPLE_VOICES", "SAMPLE_SECONDS", "Run"]
