"""A ranker's weights on disk, with its shape beside them as data."""

from pathlib import Path

import msgspec
from safetensors import safe_open
from safetensors.torch import load_file, save

from secateur_compress.learning.network import Network, Shape
from secateur_compress.parents.built_in.models import ARCHITECTURES
from secateur_compress.recipes.compact.form import Compact
from secateur_core.home.formats import decode

FORMAT = 1


class _Header(msgspec.Struct):
    format: int
    shape: Shape


def save_network(network: Network, path: Path) -> None:
    header = msgspec.json.encode(_Header(FORMAT, network.shape)).decode()
    path.write_bytes(save(network.state_dict(), {"secateur": header}))


def load_network(path: Path) -> Network:
    with safe_open(path, "pt") as file:
        header = file.metadata()["secateur"].encode()
    shape = decode(header, _Header, FORMAT, "The weights file").shape
    network = {**ARCHITECTURES, "compact": Compact}[shape.architecture](shape)
    network.load_state_dict(load_file(path))
    return network.eval()
