"""What each task does between a network and audio. Losses, examples and the training loop are in the scripts.

Each task's folder has inference.py, which begins with the contract that a network must meet, and scoring.py.

    base.py      the base of those contracts, the flags that tasks read, and `Task`
    loading.py   loading a checkpoint, also with a network from the user's own file
    released.py  turning the authors' released files and names into model folders
    job.py       what infer.py does to one input
    unit_tables.py   the units of all inputs as one parquet or JSONL file
    chaining.py  one job after another, for --then; loudness.py is the last step, for --loudness
    arrays.py    calling a network on NumPy arrays, at any sample rate and channel count
    systems.py   what score.py compares: networks, and folders of any tool's outputs
    conversion_scoring.py   what the scoring of speech and of singing conversion share
    quality_scoring.py      scoring folders of recordings that belong to no task
"""

from collections.abc import Sequence

from common.errors import require
from common.flags import warn_if_set
from tasks.base import AudioModel, InferOptions, ScoreOptions, Task, Test
from tasks.bwe.inference import bwe_job
from tasks.bwe.scoring import bwe_test
from tasks.chaining import at_loudness, one_after_another
from tasks.enhance.inference import enhance_job
from tasks.enhance.scoring import enhance_test
from tasks.job import Job
from tasks.scoring.quality import quality_test
from tasks.scoring.systems import OutputFolder
from tasks.separate.inference import separate_job
from tasks.separate.scoring import separate_test
from tasks.svc.job import svc_job
from tasks.svc.scoring import svc_test
from tasks.vqvae.inference import vqvae_job
from tasks.vqvae.scoring import vqvae_test

TASKS = {
    "enhance": Task(enhance_job, enhance_test, ("strength",), score_flags=("metrics",)),
    "separate": Task(separate_job, separate_test, ("two_stems", "shifts", "overlap", "batch_size", "bf16")),
    "bwe": Task(bwe_job, bwe_test, ("input_rate",), score_flags=("metrics",)),
    "vqvae": Task(
        vqvae_job, vqvae_test, ("speaker", "units", "fold_frames"), score_flags=("metrics", "speaker", "abx")
    ),
    "svc": Task(
        svc_job,
        svc_test,
        ("speaker", "transpose", "blend", "auto_f0", "noise_scale", "content_model", "gate", "separator", "keep_parts"),
        score_flags=("metrics", "speaker"),
    ),
}
INFER_FLAGS = sorted({name for task in TASKS.values() for name in task.infer_flags})
_SCORE_FLAGS = sorted({name for task in TASKS.values() for name in task.score_flags})
# The other flags of score.py that only some tasks read. Commands have always been free to give them, so they only warn.
_TASKS_OF_SCORE_FLAG = {
    **dict.fromkeys(("shifts", "overlap", "museval"), ("separate",)),
    "input_rate": ("bwe",),
    "fold_frames": ("vqvae",),
    **dict.fromkeys(("speakers", "judge_dataset", "recogniser"), ("vqvae", "svc")),
    **dict.fromkeys(("transpose", "blend", "content_model"), ("svc",)),
}


def find_task(name: str) -> Task:
    require(name in TASKS, f"the checkpoint is a model for {name}, but the tasks are {', '.join(TASKS)}")
    return TASKS[name]


def make_job(model: AudioModel, task: str, args: InferOptions) -> Job:
    """What infer.py does to each input with this model. Another task's flags are refused."""
    return make_chained_job([(model, task)], args)


def make_chained_job(stages: Sequence[tuple[AudioModel, str]], args: InferOptions) -> Job:
    """As `make_job`, for several (model, task) pairs in a row. Each flag goes to the models that it applies to."""
    tasks = [task for _, task in stages]
    allowed = {name for task in tasks for name in find_task(task).infer_flags}
    if args.separator:  # it takes the flags of separation
        allowed.update(TASKS["separate"].infer_flags)
    for name in INFER_FLAGS:
        is_default = getattr(args, name) == getattr(InferOptions, name)
        require(is_default or name in allowed, f"--{name} does not apply to a model for {' or '.join(tasks)}")
    job = one_after_another([find_task(task).make_job(model, args) for model, task in stages])
    return job if args.loudness is None else at_loudness(job, args.loudness)


def make_test(systems: Sequence[AudioModel | OutputFolder], task: str | None, args: ScoreOptions) -> Test:
    """How score.py scores these systems. Without a task they are folders of recordings, scored by --metrics alone."""
    found = find_task(task) if task else None
    allowed = found.score_flags if found else ("metrics",)
    for name in _SCORE_FLAGS:
        require(not getattr(args, name) or name in allowed, f"--{name} does not apply to {task or 'plain recordings'}")
    unread = [name for name, tasks in _TASKS_OF_SCORE_FLAG.items() if task not in tasks]
    warn_if_set(args, f"on {task or 'plain recordings'}", *unread)
    if found:
        return found.make_test(systems, args)
    return quality_test([system for system in systems if isinstance(system, OutputFolder)], args)
