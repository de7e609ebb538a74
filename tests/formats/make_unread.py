"""python -m tests.formats.make_unread N: a home whose service was killed in the middle of a ramp.

Part of its journal is labelled, part is sealed and unread, and part is still open. Like `make`, it is run
once, by the release that has format N. Request k was shown, and was clicked if k is a multiple of 3.
"""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import msgspec

from secateur.rollouts import transitions
from tests.formats.contents import START
from tests.loop.shop import WINDOW, Shop, blurred


def fill(home):
    shop = Shop(home)
    shop.start(blurred(0.05, seed=2))
    shop.change(transitions.advance, "A test.", START)
    for number in range(400):
        shop.clock.now += WINDOW / 100
        row = {
            "user": f"u{number % 50}",
            "item": number % 100,
            "price": number,
            "mail": f"p{number}@example.com",
        }
        request = {"unit": f"p{number}", "request_id": f"r{number}", "rows": [row]}
        shop.engine.predict(msgspec.json.encode(request))
        shop.tell(f"r{number}", shown=[0])
        if number >= 20 and (number - 20) % 3 == 0:
            shop.tell(f"r{number - 20}", clicked=[0])
        if number % 40 == 39 and number < 390:
            shop.tick(shop.clock.now) if number < 250 else shop.engine.seal()
    for number in range(381, 400, 3):
        shop.tell(f"r{number}", clicked=[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fill(home := Path(scratch, "home"))
        shutil.rmtree(home / "local/incoming")
        with tarfile.open(Path(__file__).with_name(f"unread-{sys.argv[1]}.tar.xz"), "x:xz") as archive:
            archive.add(
                home, "home", filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False)
            )
