"""Runs rdma-core's tests, each in a process of its own, and holds the results against the list of skips.

Usage: pyverbs_judge.py REGEX [OPTION OF THE SUITE]...
"""

import gc
import importlib
import os
import re
import sys
import tempfile
import unittest
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rdma_core.run import flatten, isolated

SKIPS = Path(__file__).with_name("pyverbs-skips.txt")


class Skip(NamedTuple):
    """Patterns for the names of tests and for the suite's reason, and whether they may pass too."""

    names: str
    reason: str
    may_pass: bool


def listed_skips() -> Iterator[Skip]:
    for line in SKIPS.read_text().splitlines():
        if line.strip() and not line.startswith("#"):
            names, reason = line.removeprefix("?").split(maxsplit=1)
            yield Skip(names, reason, line.startswith("?"))


def is_right(result: str, reason: str, skip: Skip | None) -> bool:
    if result == "passed":
        return skip is None or skip.may_pass
    return result == "skipped" and skip is not None and bool(re.search(skip.reason, reason))


def load_suite() -> dict[str, unittest.TestCase]:
    """Every test by its name. The suite reads its options from the command line."""
    importlib.import_module("args_parser").parser.parse_args()
    suite = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module("tests"))
    gc.freeze()
    return {test.id().removeprefix("tests."): test for test in flatten(suite)}


def quietly(test: unittest.TestCase) -> tuple[str, str, str]:
    """Runs a test, and gives its result, the reason for that, and all that it printed."""
    streams = {stream: os.dup(stream) for stream in (1, 2)}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        for stream in streams:
            os.dup2(output.fileno(), stream)
        result, reason = isolated(test)
        for stream, saved in streams.items():
            os.dup2(saved, stream)
            os.close(saved)
        output.seek(0)
        return result, reason, output.read()


def main() -> int:
    wanted, skips = sys.argv.pop(1), list(listed_skips())
    tests = load_suite()
    counts: Counter[str] = Counter()
    unused = [skip.names for skip in skips if not any(re.search(skip.names, name) for name in tests)]
    for pattern in unused:
        print(f"{SKIPS.name} lists {pattern}, which matches no test")

    for name, test in tests.items():
        if not re.search(wanted, name):
            continue
        result, reason, output = quietly(test)
        listed = next((skip for skip in skips if re.search(skip.names, name)), None)
        if is_right(result, reason, listed):
            counts[result] += 1
            continue
        counts["wrong"] += 1
        expected = "pass" if listed is None else f"be skipped with: {listed.reason}"
        print(f"{output}WRONG: {name} {result}: {reason}\n  It should {expected}")

    passed, skipped, wrong = counts["passed"], counts["skipped"], counts["wrong"]
    print(f"{passed} passed, {skipped} were skipped as listed, and {wrong} went wrong.")
    return int(bool(wrong or unused or not counts))


if __name__ == "__main__":
    sys.exit(main())
