"""Checks the torch backend on a GPU, times it beside transformers, and ends with tables to paste into a report.

All weights are random, so it needs no network. It exits with 1 if a check fails or is not reached in time.
`--device cpu --small` runs the same steps without a GPU.
"""

import argparse
import importlib.metadata
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # The tiny models are the tests'.

import cuda_families
import cuda_races
import torch
import transformers as hf

from samewise import SamewiseError
from samewise.backends.torch.runner import kernels_for
from samewise.backends.torch_support import open_device
from samewise.errors import first_line

DTYPES = ("float32", "bfloat16", "float16")
NOT_REACHED = "not reached"


class Table:
    def __init__(self, title: str, rows: list[str], columns: list[str]) -> None:
        self.title, self.rows, self.columns = title, rows, columns
        self.cells = {(row, column): NOT_REACHED for row in rows for column in columns}

    @property
    def passes(self) -> bool:
        return not any(cell == NOT_REACHED or cell.startswith("FAILED") for cell in self.cells.values())

    def fill(self, row: str, column: str, check: Callable[[str, str], str]) -> None:
        try:
            cell = check(row, column)
        except Exception as error:
            traceback.print_exc()
            cell = f"FAILED: {type(error).__name__} {first_line(error)[:100].replace('|', '/')}"
        self.cells[row, column] = cell
        print(f"{row} in {column}: {cell}", file=sys.stderr, flush=True)

    def __str__(self) -> str:
        lines = [[self.title, *self.columns], ["---"] * (1 + len(self.columns))]
        lines += [[row, *(self.cells[row, column] for column in self.columns)] for row in self.rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def describe(device: torch.device) -> str:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "No GPU"
    libraries = ["samewise", "torch", "transformers", *["triton"] * (kernels_for(device).NAME == "Triton")]
    return ", ".join([card, *(f"{name} {importlib.metadata.version(name)}" for name in libraries)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--family", nargs="+", default=cuda_families.FAMILIES, choices=cuda_families.FAMILIES)
    parser.add_argument("--dtype", nargs="+", default=DTYPES, choices=DTYPES)
    parser.add_argument("--small", action="store_true", help="time small models in place of real sizes")
    parser.add_argument("--minutes", type=float, default=7.5, help="after which it reports what it has")
    arguments, start = parser.parse_args(), time.monotonic()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    try:
        device = open_device(arguments.device, None)
    except SamewiseError as error:
        sys.exit(f"error: {error}")
    raced = [family for family in cuda_races.SIZES if family in arguments.family]
    families = Table("Family", arguments.family, arguments.dtype)
    races = Table("At real size", raced, [dtype for dtype in arguments.dtype if dtype != "float16"])

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        checks = {
            families: partial(cuda_families.check, Path(folder, "tiny"), str(device)),
            races: partial(cuda_races.race, Path(folder, "large"), str(device), arguments.small),
        }
        # Type by type, so that a slow machine gets some of each table.
        work = [
            (table, row, dtype) for dtype in DTYPES for table in checks if dtype in table.columns for row in table.rows
        ]
        worker = threading.Thread(
            target=lambda: [table.fill(row, dtype, checks[table]) for table, row, dtype in work], daemon=True
        )
        worker.start()
        worker.join(max(60 * arguments.minutes - (time.monotonic() - start), 0))
        print(
            f"{describe(device)}; {time.monotonic() - start:.0f} s.",
            *(each for each in checks if each.cells),
            sep="\n\n",
            flush=True,
        )
        return 0 if families.passes and races.passes else 1


if __name__ == "__main__":
    os._exit(main())  # A check that is out of time may be in the middle of a kernel.
