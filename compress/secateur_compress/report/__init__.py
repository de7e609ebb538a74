"""Self-contained HTML pages. Nothing here imports torch."""

from secateur_compress.report.run import write_report

__all__ = ["write_report"]
