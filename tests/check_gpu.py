"""`make gpu-check`: test_gpu.py and a short benchmark on one card, printed as one table for a report.

The tests use tiny models, and leave out --compile, which takes minutes for each. The benchmark uses the presets' own
sizes, so it fetches singing's content encoder, and `paper` is meant for 24 GB.
"""

import platform
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks import __main__ as benchmark
from benchmarks.scripts import measure, on_gpu
from common.checkpoint import RELEASE, ROOT
from common.errors import first_line, plain_errors, require

CHECKS = ["bf16 gradients", "bf16 resume, inference", "fp16 gradients", "fp16 resume, inference"]
LEGEND = "Gradients are compared with fp32's. dB is the SNR of inference against the CPU's."
TIMED_SECONDS = 2


def run_tests(selection):
    """Runs the tests of test_gpu.py that `pytest -k` selects. Returns pytest's exit status and its JUnit report."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-q", "--tb=short", "-n", "auto", "--maxprocesses", "4", "-o", "junit_family=legacy"]
        command = [sys.executable, "-m", "pytest", "tests/test_gpu.py", "-k", selection, "--junitxml", report]
        status = subprocess.run([*command, *options], cwd=ROOT).returncode
        require(report.exists(), "pytest did not start: see its message above")
        return status, report.read_text("utf-8")


def outcomes(report):
    """The cells of a JUnit report, as {row: {column: text}}. A test without a preset gets a row of its own."""
    table = defaultdict(dict)
    for test in ElementTree.fromstring(report).iter("testcase"):
        tags = {child.tag for child in test}
        outcome = "FAILED" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "ok"
        cell = ", ".join([outcome, *(figure.get("value") for figure in test.iter("property"))])
        if case := re.fullmatch(r"(\w+)\[(\w+)-(\w+)-\w+-(\w+)-]", test.get("name")):
            name, task, preset, precision = case.groups()
            check = "gradients" if "gradient" in name else "resume, inference"
            table[f"{task}/{preset}"][f"{precision} {check}"] = cell
        else:
            table[f"{test.get('name').removeprefix('test_').replace('_', ' ')}: {cell}"] = {}
    return table


def speed(name, flags):
    """The cells of one case of the benchmark. A failure, such as a lack of memory, leaves the others to run."""
    print(f"Timing {name}.", flush=True)
    try:
        figures = benchmark.apart(measure, benchmark.CASES[name], f"--num_threads 1 {flags}", TIMED_SECONDS)
    except Exception as error:
        return {benchmark.SPEED_COLUMNS[0]: f"FAILED: {first_line(error)[:100]}"}
    return dict(zip(benchmark.SPEED_COLUMNS, benchmark.speed_cells(figures), strict=True))


def check(selection, cases, flags=""):
    """Prints the table for these tests and cases of the benchmark. Raises `UserError` if anything in it has failed."""
    started = time.monotonic()
    status, report = run_tests(selection)
    table = outcomes(report)
    for name in cases:
        table[name] |= speed(name, flags)

    print(f"\nfivefold {RELEASE} on {benchmark.machine(threads=1)}")
    print(
        f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, accelerate {version('accelerate')}, "
        f"Python {platform.python_version()}, {platform.system()}, {(time.monotonic() - started) / 60:.1f} minutes"
    )
    columns = [*CHECKS, *benchmark.SPEED_COLUMNS]
    benchmark.print_header(["Case", *columns])
    for name, cells in sorted(table.items()):
        print(benchmark.markdown_row([name, *(cells.get(column, "") for column in columns)]))
    print(f"\n{LEGEND}")
    has_failed = any(cell.startswith("FAILED") for cells in table.values() for cell in cells.values())
    require(status == 0 and not has_failed, "not every check passed: see above")


def main():
    require(on_gpu(), f"this check needs a CUDA GPU, and torch {torch.__version__} has none to use")
    check("not cpu-bf16 and not compile", benchmark.CASES)


if __name__ == "__main__":
    with plain_errors():
        main()
