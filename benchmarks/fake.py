"""How long the fake apiserver takes to start, beside a real one.

python -m benchmarks.fixture_start [--no-real]
"""

import argparse
import statistics
import time

from kcache.testing import ControlPlane, FakeApiServer
from tests.conformance.samples import pod
from tests.conformance.wire import Wire

TARGET = 0.050


def measure(make):
    """Seconds until the server has stored a first pod over HTTP, and then to stop it."""
    began = time.perf_counter()
    with make() as server:
        assert Wire(server.configuration, "default").post("pods", pod()).ok
        ready = time.perf_counter()
    return ready - began, time.perf_counter() - ready


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-real", action="store_true", help="leave out the real apiserver")
    real = not parser.parse_args().no_real
    starts, stops = zip(*(measure(FakeApiServer) for _ in range(101)), strict=True)
    typical = statistics.median(starts[1:])
    print(f"fake, first in the process  {starts[0] * 1000:7.1f} ms")
    print(f"fake, median of 100 more    {typical * 1000:7.1f} ms")
    print(f"fake, slowest of those      {max(starts[1:]) * 1000:7.1f} ms")
    print(f"fake, median stop           {statistics.median(stops) * 1000:7.1f} ms")
    if real:
        slow = statistics.median(measure(ControlPlane)[0] for _ in range(3))
        print(f"real, median of 3           {slow * 1000:7.1f} ms ({slow / typical:.0f}x)")
    met = max(starts[0], typical) < TARGET
    print(f"target of {TARGET * 1000:.0f} ms, first and median: {'met' if met else 'MISSED'}")


if __name__ == "__main__":
    main()
