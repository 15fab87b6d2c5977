"""Log a search's elapsed time and memory after each generation."""

import argparse
import time

from benches import harness
from scratchnet.watcher import Watcher
from scratchnet_apps.signs.architecture_search import search


class MemoryLog(Watcher):
    def __init__(self) -> None:
        self.start = time.perf_counter()

    def note(self, text: str) -> None:
        resident_mb, peak_mb = harness.read_memory_mb("VmRSS"), harness.read_memory_mb("VmHWM")
        minutes = (time.perf_counter() - self.start) / 60
        print(f"{minutes:5.1f} min {resident_mb:5.0f} MB (peak {peak_mb:.0f})  {text}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", required=True)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--budget", type=float)
    parser.add_argument("--preset", default="default")
    parser.add_argument("--batch-size", type=int)
    log = MemoryLog()
    result = search(**vars(parser.parse_args()), watcher=log)
    log.note(f"Done: {result.evaluated} genomes, {result.spent:.3g} FLOPs, {result.genome}")


if __name__ == "__main__":
    main()
