"""Keeps a ranking model cheap and accurate in production."""

import secateur_core  # noqa: F401  (switches telemetry off before onnxruntime and BentoML load)
