"""Runs rdma-core's tests in the guest, each in a process of its own, and judges the results.

Usage: run.py ib|roce verbs|vfio [OPTION OF THE SUITE]...

The file `wanted` beside this one says which tests to run: `all`, `part` or a regular expression.
"""

import gc
import importlib
import os
import re
import select
import signal
import sys
import termios
import time
import unittest
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).parent
SECONDS_FOR_A_TEST = 180

# A test that begins to be skipped fails nothing else, so the passes are counted.
FEWEST_PASSES = {
    ("verbs", "all", "ib"): 150,
    ("verbs", "all", "roce"): 165,
    ("verbs", "part", "ib"): 50,
    ("verbs", "part", "roce"): 50,
}

# The part leaves out the subjects of which no test can pass on the model.
OUTSIDE_THE_PART = re.compile(
    r"efa|cuda|DmaBuf|crypto|odp|tag_matching|mkey_sig|sched|lag_affinity"
    r"|test_flow\.|mlx5_flow|mlx5_dr|rss_traffic"
)
ON_BOTH_LINKS = re.compile(r"test_addr|rdmacm|vfio")


def is_wanted(name: str, wanted: str, link: str) -> bool:
    """The part gives most tests to one link or the other, by a hash of their names."""
    if wanted != "part":
        return wanted == "all" or bool(re.search(wanted, name))
    if OUTSIDE_THE_PART.search(name):
        return False
    return bool(ON_BOTH_LINKS.search(name)) or link == ("ib", "roce")[zlib.crc32(name.encode()) % 2]


def known_failures(link: str) -> dict[str, str]:
    """The tests that fail on this link, each with what its error must say."""
    known = {}
    for line in (HERE / "failures.txt").read_text().splitlines():
        if line.strip() and not line.startswith("#"):
            links, name, error = line.split(maxsplit=2)
            if links in (link, "both"):
                known[name] = error
    return known


def verdict(kind: str, text: str) -> None:
    with open("/dev/ttyS1", "w") as port:
        print(kind, text, file=port, flush=True)
        termios.tcdrain(port)


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for item in suite:
        yield from flatten(item) if isinstance(item, unittest.TestSuite) else [item]


def load_suite() -> dict[str, unittest.TestCase]:
    """Every test by its name. The suite reads its options from the command line."""
    sys.path[:0] = ["/suite", "/suite/tests"]
    importlib.import_module("args_parser").parser.parse_args()
    suite = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module("tests"))
    # This one is slow to import, so it is not left to each test that needs it.
    importlib.import_module("tests.mlx5_prm_structs")
    gc.freeze()
    return {test.id().removeprefix("tests."): test for test in flatten(suite)}


def outcome(test: unittest.TestCase) -> tuple[str, str]:
    """Runs a test in this process, and gives `passed`, `failed` or `skipped` with the reason."""
    result = unittest.TestResult()
    unittest.TestSuite([test]).run(result)
    for _, trace in result.errors + result.failures:
        print(trace)
        last = trace.split("Traceback (most recent call last):")[-1].splitlines()
        return "failed", " ".join(line for line in last if not line.startswith(" "))
    return ("skipped", str(result.skipped[0][1])) if result.skipped else ("passed", "")


def isolated(test: unittest.TestCase) -> tuple[str, str]:
    """Runs a test in a child, and ends every process that it started."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.setpgid(0, 0)
            os.write(writer, " ".join(" ".join(outcome(test)).split())[:300].encode())
        finally:
            os._exit(0)
    os.close(writer)
    handle = os.pidfd_open(child)
    ended = select.select([handle], [], [], SECONDS_FOR_A_TEST)[0]
    os.killpg(child, signal.SIGKILL)
    answer = f"failed there was no result in {SECONDS_FOR_A_TEST} s"
    if ended:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        answer = os.read(reader, 4096).decode() or f"failed the process ended with status {status}"
    os.close(handle)
    os.close(reader)
    result, _, reason = answer.partition(" ")
    return result, reason


def main() -> None:
    link, group = sys.argv.pop(1), sys.argv.pop(1)
    wanted = (HERE / "wanted").read_text()
    known = known_failures(link)
    tests = load_suite()
    for name in known.keys() - tests.keys():
        verdict("fail", f"{name} is in failures.txt, but not in the suite")

    counts: Counter[str] = Counter()
    for name, test in tests.items():
        if name.startswith("test_mlx5_vfio.") != (group == "vfio") or not is_wanted(name, wanted, link):
            continue
        print("===", name)
        started = time.monotonic()
        result, reason = isolated(test)
        print(f"result: {result} {name} {time.monotonic() - started:.1f} s {reason}")
        counts[result] += 1
        if name in known:
            if result != "failed" or known[name] not in reason:
                print("failures.txt says that this test fails with:", known[name])
                verdict("fail", name)
        elif result != "skipped":
            verdict("pass" if result == "passed" else "fail", name)

    verdict("note", ", ".join(f"{counts[result]} {result}" for result in ("passed", "failed", "skipped")))
    if fewest := FEWEST_PASSES.get((group, wanted, link)):
        verdict("pass" if counts["passed"] >= fewest else "fail", f"at least {fewest} pass")
    elif group == "verbs" and not counts:
        verdict("fail", f"no test matches {wanted}")


if __name__ == "__main__":
    main()
