"""Where BentoML finds the service, in a checkout and in a built bento, neither of which need be installed."""

import sys
from pathlib import Path

_root = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(_root / "core"), str(_root / "service")]

from secateur_service.bento import Secateur  # noqa: E402

__all__ = ["Secateur"]
