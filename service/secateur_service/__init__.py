"""The BentoML service."""

import secateur_core  # noqa: F401  (switches telemetry off before onnxruntime and BentoML load)
