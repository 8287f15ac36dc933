"""Speed and memory of the real scripts, beside peers and the originals. Run `python -m benchmarks`."""
