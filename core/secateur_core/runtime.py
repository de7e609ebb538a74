"""The one way in which an onnxruntime session is opened."""

from pathlib import Path

import onnxruntime as ort


def open_session(model: Path | bytes, threads: int = 1, *, serving: bool = False) -> ort.InferenceSession:
    """For `serving`, the model runs on a GPU if onnxruntime can, and denormals count as zero."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4
    # Idle threads would spin on a core that serving needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if serving:
        # Denormals are very slow on Intel. This changes the calling thread's arithmetic for good, so it is
        # not done to a user's own program.
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
    source = model if isinstance(model, bytes) else model.read_bytes()
    providers: list[str | tuple[str, dict[str, str]]] = ["CPUExecutionProvider"]
    if serving and "CUDAExecutionProvider" in ort.get_available_providers():
        # TF32 keeps three decimal digits, which is not the model that the gate judged.
        providers.insert(0, ("CUDAExecutionProvider", {"use_tf32": "0"}))
    return ort.InferenceSession(source, options, providers=providers)
