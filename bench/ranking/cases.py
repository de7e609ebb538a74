"""The data sets, by their paths below the data folder."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    arch: str
    data: str
    label: str
    budget: float
    valid: str | None = None
    test: str | None = None


def _frappe(arch: str) -> Case:
    return Case(arch, "frappe/train.csv.gz", "label", 0.001, "frappe/valid.csv.gz", "frappe/test.csv.gz")


CASES = {
    "frappe-deepfm": _frappe("deepfm"),
    "criteo": Case("deepfm", "criteo/train.txt.gz", "column_1", 0.005),
    "movietweetings": Case("deepfm", "movietweetings/likes.csv.gz", "label", 0.001),
    "frappe-dcnv2": _frappe("dcnv2"),
    "frappe-dlrm": _frappe("dlrm"),
}
