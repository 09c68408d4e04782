"""Fuzzes our parsers for a bounded time: python -m tests.fuzz [--seconds N] [--seed N] [TARGET]...

Each distinct failure is printed once. `--seed N --seconds 0 TARGET` runs that one input again.
"""

import signal
import time
import traceback
from itertools import count
from random import Random

import click

from tests.fuzz.targets import TARGETS

SECONDS_PER_INPUT = 5


def raise_timeout(*_):
    raise TimeoutError(f"one input took over {SECONDS_PER_INPUT} s")


def run_target(name, seconds, first_seed):
    deadline, failures = time.monotonic() + seconds, set()
    for seed in count(first_seed):
        run = TARGETS[name](Random(seed))
        test_input = next(run)
        try:
            signal.alarm(SECONDS_PER_INPUT)
            next(run, None)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (location := f"{frame.filename}:{frame.lineno}") not in failures:
                failures.add(location)
                print(f"{name}, seed {seed}: {error!r:.200} at {location}\n  {test_input!r:.2000}")
        finally:
            signal.alarm(0)
        if time.monotonic() > deadline:
            break
    print(f"{name}: {seed - first_seed + 1:,} inputs, {len(failures)} failures")
    return len(failures)


@click.command(help=__doc__)
@click.argument("targets", nargs=-1, type=click.Choice([*TARGETS]))
@click.option("--seconds", type=click.FloatRange(0, 3600), default=30, help="For each target.")
@click.option("--seed", default=0)
def main(targets, seconds, seed):
    signal.signal(signal.SIGALRM, raise_timeout)
    raise SystemExit(sum(run_target(name, seconds, seed) for name in targets or TARGETS) > 0)


if __name__ == "__main__":
    main()
