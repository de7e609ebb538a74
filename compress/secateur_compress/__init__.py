"""Training, pruning, search, export and the gate."""

import secateur_core  # noqa: F401  (switches telemetry off before onnxruntime loads)
