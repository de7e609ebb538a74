"""What training, serving and control share. Importing it switches third-party telemetry off."""

import os

# Both are read once, when their library is imported. BentoML ignores any spelling but "true".
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["BENTOML_DO_NOT_TRACK"] = "true"
