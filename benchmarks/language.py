"""Run the studies of docs/language.md. Run it again to resume.

    python -m benchmarks.language DATA_ROOT [PROTOCOL ...] [--FLAG=VALUE ...]

A protocol is a name in ``benchmarks/protocols/language``; by default all are run.
Flags go to ``avalanche-isolation run``, such as ``--jobs=2`` or ``--device=cuda``.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PROTOCOLS = HERE / "protocols" / "language"
#: SuperNI's tasks in order 1, by their numbers there.
ORDER = {
    **{"samsum": 1572, "sst2": 363, "xsum": 1290, "outcomes": 181, "quoref": 2},
    **{"relations": 1510, "multiwoz": 639, "personachat": 1729, "commonsense": 73},
    **{"diplomacy": 1590, "glucose": 748, "reddit": 511, "sciq": 591},
    **{"sentiment140": 1687, "emotions": 875},
}


def write_tables(data_root: Path, out: Path) -> None:
    """Write each task three times: plain, after its instruction, and after its name.

    The instruction is its first line. Tables named ``valid`` are left out, since they
    repeat the test rows, and so are the six rows whose answer is empty.
    """
    for name, number in ORDER.items():
        (task,) = (data_root / "superni").glob(f"task{number:03}_*")
        instruction = (task / "instruction.txt").read_text("utf-8").splitlines()[0]
        starts = {"instructed": f"{instruction.strip()} ", "named": f"{name}: "}
        for kind, start in ({"plain": ""} | starts).items():
            (folder := out / kind / name).mkdir(parents=True, exist_ok=True)
            for part in "train.jsonl", "test.jsonl":
                with open(task / part, encoding="utf-8") as file:
                    rows = [
                        r for r in map(json.loads, file) if "".join(r["output"]).strip()
                    ]
                lines = (json.dumps(r | {"input": start + r["input"]}) for r in rows)
                (folder / part).write_text("\n".join(lines), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_root", type=Path)
    parser.add_argument("protocols", nargs="*")
    arguments, flags = parser.parse_known_args()
    tables = HERE.parent / "build" / "language"
    write_tables(arguments.data_root, tables)
    wnut = arguments.data_root / "tokens" / "wnut17"
    shutil.copytree(
        wnut, tables / "wnut17", copy_function=shutil.copyfile, dirs_exist_ok=True
    )
    for name in arguments.protocols or sorted(p.stem for p in PROTOCOLS.glob("*.toml")):
        command = ["run", PROTOCOLS / f"{name}.toml", "--data-root", tables]
        command += ["--out", HERE / "results" / "manual", "--no-report", *flags]
        subprocess.run(
            [sys.executable, "-m", "avalanche_isolation", *command], check=True
        )


if __name__ == "__main__":
    main()
