"""Writing and reading a journal without a service or a controller."""

import msgspec
import numpy as np

from secateur_core.journal import segments
from secateur_core.journal.blocks import Request, encode, pack_columns, request_batch
from secateur_core.journal.reader import every_row, requests_of, scored_rows
from secateur_core.journal.sealed import join_batches
from secateur_core.journal.spool import spools_folder
from secateur_core.journal.writer import JournalWriter


def batch(request_id, columns=None, scores=(0.5,)):
    """One answered request. `columns` maps names to lists of values."""
    columns = columns or {"user": ["u1"], "item": [1], "price": [1]}
    values = np.array(scores, "<f4").tobytes() + pack_columns(list(columns.values()))
    request = Request(request_id, "u1", "v1", "v1", 1, 1.0, 0.001, None, len(scores), 0, len(values))
    return request_batch(encode(list(columns)), [request], values)


def rows_in(batches, columns, picks=None):
    index, values = join_batches(batches)
    requests = requests_of({0: index})
    return scored_rows(requests, every_row(requests) if picks is None else picks, columns, lambda _: values)


def started_writer(registry, **options):
    writer = JournalWriter(registry, **options)
    writer.seal()
    return writer


def stored_indexes(registry):
    listed = segments.list_segments(registry)
    return {number: segments.fetch(registry, segment)[0].head for number, segment in enumerate(listed)}


def stored_requests(registry):
    return requests_of(stored_indexes(registry))


def kill(writer):
    """Leave its folder as the death of its process would."""
    for segment in writer._uncompressed:
        open(segment.file).close()  # noqa: PTH123
    writer._spool.release()
    path = spools_folder(writer.registry) / writer._name / "owner.json"
    if path.exists():
        owner = msgspec.json.decode(path.read_bytes())
        path.write_bytes(msgspec.json.encode(owner | {"process": owner["process"] | {"born": 0}}))
