service: service.entry:Secateur
# Not `secateur`: BentoML tries a tag as a module first, and would import an installed package.
name: secateur-service
description: Serves the models of a Secateur home behind their rollouts.
include:
  - core/secateur_core/**/*.py
  - service/**/*.py
envs:
  - {name: BENTOML_DO_NOT_TRACK, value: "true"}
  - {name: ORT_DISABLE_TELEMETRY, value: "1"}
  # For the image: `python -m secateur_service` finds the code, and listens beyond the container's loopback.
  - {name: PYTHONPATH, value: "/home/bentoml/bento/src/core:/home/bentoml/bento/src/service"}
  - {name: SECATEUR_SERVE__HOST, value: "0.0.0.0"}
python:
  lock_packages: false
  packages:
    - bentoml>=1.4.40,<1.5
    - cronsim>=2.6
    - httptools>=0.6
    - msgspec>=0.19
    - numpy>=2.0
    - obstore>=0.12
    - onnxruntime>=1.32
    - prometheus-client>=0.21
    - psutil>=7
    - pydantic>=2.12
    - pydantic-settings>=2.12
    - pyyaml>=6
    - uvicorn>=0.58,<0.59
    - uvloop>=0.21
    - zstandard>=0.23
