"""An `evaluate` module that turns per-file scores into a mean with its 95% interval.

    summary = evaluate.load("common/score_summary.py")
    summary.compute(metric=["pesq", "pesq"], value=[2.1, 2.5])

It imports nothing from this project, so that it loads on its own.
"""

import datasets
import evaluate
import numpy as np
import scipy.stats


class ScoreSummary(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="Mean and 95% Student interval of each metric over files. NaN counts as not scored.",
            citation="",
            features=datasets.Features(metric=datasets.Value("string"), value=datasets.Value("float64")),
        )

    def _compute(self, metric: list[str], value: list[float]) -> dict[str, dict[str, float]]:
        all_names = np.array(metric)
        all_values = np.array(value, float)
        summary = {}
        for name in dict.fromkeys(metric):
            values = all_values[all_names == name]
            scored = values[np.isfinite(values)]
            count = len(scored)
            half_width = np.nan
            if count > 1:
                half_width = float(scipy.stats.t.ppf(0.975, count - 1) * scipy.stats.sem(scored))
            summary[name] = {
                "mean": float(scored.mean()) if count else np.nan,
                "interval": half_width,
                "scored": count,
                "missing": len(values) - count,
            }
        return summary
