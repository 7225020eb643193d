"""Print the lower bounds of ``setup.cfg`` as exact pins, for ``pip install -r``.

Extras are named as arguments: ``python .ci/lower_bounds.py test``.
"""

import configparser
import re
import sys
from pathlib import Path


def pins(extras: list[str]) -> list[str]:
    """Return the oldest allowed release of each requirement, with its marker."""
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg", encoding="utf-8")
    lists = [setup["options"]["install_requires"]]
    lists += [setup["options.extras_require"][extra] for extra in extras]
    found = []
    for line in filter(None, "\n".join(lists).splitlines()):
        bound = re.fullmatch(r"([\w.-]+)>=([\d.]+)[^;]*(;.*)?", line)
        if bound is None:
            sys.exit(f"setup.cfg: write {line!r} as name>=version.")
        found.append(f"{bound[1]}=={bound[2]}{bound[3] or ''}")
    return found


if __name__ == "__main__":
    print("\n".join(pins(sys.argv[1:])))
