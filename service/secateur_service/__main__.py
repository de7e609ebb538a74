"""`python -m secateur_service`: `secateur serve` with its settings from the environment alone."""

import argparse
import sys

from secateur_core.errors import InputError, SecateurError
from secateur_core.settings import load_settings
from secateur_service.supervisor import serve

parser = argparse.ArgumentParser(prog="python -m secateur_service", description=__doc__)
parser.add_argument("--parent", type=int, metavar="PID", help="Stop when this parent process is gone.")
try:
    serve(load_settings(), parser.parse_args().parent)
except SecateurError as error:
    print(f"Error: {error}", file=sys.stderr)
    sys.exit(2 if isinstance(error, InputError) else 1)
