"""Every test sees a private cache and a loopback Hub. Both are set before any Hugging Face library is imported."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import hub_stand_in
import pytest

HUB, HOME = hub_stand_in.start(), tempfile.mkdtemp(prefix="fivefold-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "ACCELERATE_"))]:
    del os.environ[name]
os.environ.update(
    HF_ENDPOINT=HUB.url,
    HF_HOME=HOME,
    TORCH_HOME=HOME,
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    ACCELERATE_USE_CPU="true",
    OMP_NUM_THREADS="1",
)
pytest.register_assert_rewrite("support")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by `make test-slow`")


@pytest.fixture(autouse=True)
def seeded():
    """So that no test depends on which ran before it."""
    import torch  # only after OMP_NUM_THREADS is set

    torch.manual_seed(0)


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "good")
    HUB.refuse_commits = False
    return HUB


@pytest.fixture(scope="session")
def real():
    folder = os.environ.get("FIVEFOLD_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real recordings: set FIVEFOLD_DATA to the corpus described in docs/results.md")
    return Path(folder)


@pytest.fixture(scope="session")
def enhancer(tmp_path_factory):
    """A briefly trained run that tests read and never change."""
    from support import train

    return train("enhance", tmp_path_factory.mktemp("enhancer"), "--max_steps 120 --width 32 --warmup_steps 5")
