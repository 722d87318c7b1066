"""The suites at the sizes that suit a CPU, as case files: python benchmarks/cpu_cases.py FOLDER"""

import csv
import sys
from pathlib import Path

from haloconv._bench.case_files import SUITES

# What each suite's columns are divided by. The two networks then have a batch of one.
DIVISORS = {"pointwise": {}, "ggml": {}, "resnet50": {"n": 32}, "mobile": {"n": 16}, "vae": {"h": 4, "w": 4}}


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    for suite, divisors in DIVISORS.items():
        rows = list(csv.DictReader(SUITES[suite].read_text().splitlines()))
        with (folder / f"{suite}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(row | {name: int(row[name]) // by for name, by in divisors.items()} for row in rows)


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
