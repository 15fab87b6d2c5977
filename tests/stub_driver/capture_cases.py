"""Captures each conformance case on the real CuPy, and prints the faults as JSON, by case."""

import json

from tests.conformance.test_cuda_graphs import CASES, NAMES, capture_case
from tests.stub_driver import open_stubbed_backend


def main():
    faults = {}
    with open_stubbed_backend() as (backend, driver):
        for name in NAMES:
            try:
                capture_case(CASES[name], backend)
            except Exception as error:
                driver.errors.append(repr(error))
            faults[name], driver.errors = sorted(set(driver.errors)), []
    print(json.dumps(faults))


if __name__ == "__main__":
    main()
