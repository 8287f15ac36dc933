ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif

.PHONY: setup setup-metrics demo test test-slow lint benchmark gpu-check

setup: .venv/installed

.venv/installed: requirements.txt requirements-app.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
ifdef CPU  # `make setup CPU=1` leaves out the CUDA libraries. torchaudio must be of the same build as torch.
	$(BIN)/pip install torch torchaudio --index-url https://download.pytorch.org/whl/cpu
endif
	$(BIN)/pip install -r requirements-dev.txt
	touch $@

# The optional neural estimators of score.py.
setup-metrics: .venv/installed-metrics

.venv/installed-metrics: .venv/installed requirements-metrics.txt
	$(BIN)/pip install -r requirements-metrics.txt
	touch $@

demo: setup
	$(BIN)/python train_enhance.py --dataset demo --max_minutes 1.5 --output_dir runs/demo
	$(BIN)/python -m common.demo runs/demo/synthetic
	$(BIN)/python infer.py runs/demo runs/demo/synthetic/pairs/noisy/bass_0.wav --output_dir runs/demo/cleaned
	@echo "The report is at $(CURDIR)/runs/demo/report.html"

# `make test MARKERS=` runs the slow tests too. Each worker takes its tests in order, so most files stay in one worker
# with their trained fixtures, and a worker that runs out takes over part of what the other has left.
MARKERS ?= not slow
test: setup
	$(BIN)/pytest -n 2 --dist worksteal -m "$(MARKERS)"

test-slow:
	$(MAKE) test MARKERS=slow

benchmark: setup
	$(BIN)/pip install -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks

gpu-check: setup
	PYTHONPATH=. $(BIN)/python tests/check_gpu.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
