"""A failure in a data loader's worker must end the process, which a worker that ignores SIGTERM could prevent."""

import pytest
from processes import started

SCRIPT = """
import resource
import linear_run
from common.errors import UserError, plain_errors


def example(item, rng):
    {fault}
    return {{"length": 1.0}}


linear_run.example = example
with plain_errors():
    linear_run.train_linear({folder!r}, "--num_workers 1")
"""


@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        ("item.prats", ["AttributeError", "item.prats", "--num_workers 0"]),
        ("raise UserError('a.wav is too short')", ["\nerror: a.wav is too short\n"]),
        # Shared memory is a file, so this limit refuses it as a full /dev/shm does.
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))", ["error: a data loader worker", "--shm-size"]),
    ],
)
def test_a_failing_worker_ends_the_run_with_the_remedy(tmp_path, fault, messages):
    (tmp_path / "faulty.py").write_text(SCRIPT.format(fault=fault, folder=str(tmp_path / "run")))
    with started(tmp_path / "faulty.py", []) as job:
        assert job.wait() == [1]
        for message in messages:
            assert message in job.output()
