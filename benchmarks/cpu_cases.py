"""The suites at the sizes that suit a CPU, as case files: python benchmarks/cpu_cases.py FOLDER"""

import csv
import sys
from dataclasses import replace
from pathlib import Path

from haloconv._bench.case_files import suite
from haloconv._bench.case_tables import columns_of
from haloconv._bench.cases import Case

SUITES = ("pointwise", "ggml", "resnet50", "mobile", "vae", "video", "backward")


def shrunk(case: Case) -> Case:
    """The classifiers get a batch of one, and the decoders a quarter of the height and the width."""
    if case.suite in ("pointwise", "ggml"):
        return case
    return replace(case, n=1) if case.n > 1 else replace(case, h=case.h // 4, w=case.w // 4)


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    for name in SUITES:
        rows = [columns_of(shrunk(case)) | {"name": case.name} for case in suite(name)]
        with (folder / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
