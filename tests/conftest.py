"""Every test sees a private cache and a loopback Hub. Both are set before any Hugging Face library is imported."""

import atexit
import gc
import os
import shutil
import tempfile
from pathlib import Path

import filelock
import hub_stand_in
import pytest

HUB, HOME = hub_stand_in.start(), tempfile.mkdtemp(prefix="fivefold-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
# Parallel workers share the cache of the process that started them, so the demo audio is made and decoded once.
DATASETS = os.environ["HF_DATASETS_CACHE"] if "PYTEST_XDIST_WORKER" in os.environ else f"{HOME}/datasets"
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "ACCELERATE_", "TRACKIO_"))]:
    del os.environ[name]
os.environ.update(
    HF_ENDPOINT=HUB.url,
    HF_HOME=HOME,
    HF_DATASETS_CACHE=DATASETS,
    TORCH_HOME=HOME,
    TRACKIO_DIR=f"{HOME}/trackio",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    ACCELERATE_USE_CPU="true",
    OMP_NUM_THREADS="1",
)
pytest.register_assert_rewrite("support", "processes")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by `make test-slow`")


def pytest_collection_finish():
    gc.freeze()  # or every full garbage collection would walk all that the libraries made on import


@pytest.fixture(autouse=True)
def seeded():
    """So that no test depends on which ran before it."""
    import torch  # only after OMP_NUM_THREADS is set

    torch.manual_seed(0)


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "good")
    HUB.refuse_commits = False
    yield HUB
    HUB.may_commit.set()


@pytest.fixture(scope="session")
def real():
    folder = os.environ.get("FIVEFOLD_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real recordings: set FIVEFOLD_DATA to the corpus described in docs/results.md")
    return Path(folder)


def made_once(name, make):
    """A folder that tests read and never change. The first worker to need it calls `make(folder)`."""
    folder = Path(DATASETS).parent / name
    with filelock.FileLock(f"{folder}.lock"):
        if not Path(f"{folder}.done").exists():
            make(folder)
            Path(f"{folder}.done").touch()
    return folder


@pytest.fixture(scope="session")
def enhancer():
    """A briefly trained run."""
    from support import ENHANCER, train

    flags = f"{ENHANCER} --max_steps 120 --warmup_steps 5 --report true"
    return made_once("enhancer", lambda folder: train("enhance", folder, flags))


@pytest.fixture(scope="session")
def short_sets():
    """A short data set in each layout, and a narrow-band file to run the models on."""
    from support import write_short_sets

    return made_once("short_sets", write_short_sets)


@pytest.fixture(scope="session")
def preset_run(short_sets):
    """`preset_run(task, preset)` is a run of four steps at a tiny size, which is trained once for the whole suite."""
    from support import preset_flags, train_preset

    def run_of(task, preset):
        flags = preset_flags(task, short_sets)
        return made_once(f"{task}_{preset}", lambda folder: train_preset(task, preset, folder, flags))

    return run_of
