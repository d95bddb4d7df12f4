"""Compares random programs with XLA: on a GPU if there is one, else on the simulator."""

import argparse
import functools
import os
import sys
import time

from . import campaign


def _seeds(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=_seeds, help="a seed, or a range such as 0:2000")
    parser.add_argument("--workers", type=int, default=1, help="processes (default: 1)")
    parser.add_argument("--limit", type=float, default=120, help="seconds for one program")
    parser.add_argument("--budget", type=float, help="seconds after which to stop and sum up")
    parser.add_argument("--f32", action="store_true", help="write f32 programs, not 16-bit ones")
    parser.add_argument("--experts", action="store_true", help="write programs with ragged dots")
    parser.add_argument("--generation", action="store_true", help="write programs that decode")
    parser.add_argument("--losses", action="store_true", help="write the rarer forms of losses")
    parser.add_argument("--attention", action="store_true", help="write attention's rarer forms")
    parser.add_argument("--norms", action="store_true", help="write norms between the dots")
    parser.add_argument("--quantized", action="store_true", help="write dots in fp8 and int8")
    parser.add_argument("--convolutions", action="store_true", help="write blocks of convolutions")
    parser.add_argument("--show", action="store_true", help="only print the programs")
    parser.add_argument("--build", action="store_true", help="only compile them for the target")
    parser.add_argument("--target", default="h100", help="the card to plan for (default: h100)")
    arguments = parser.parse_args()
    seeds = [seed for some in arguments.seeds for seed in some]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    from .generator import generate

    styles = "f32", "experts", "generation", "losses", "attention", "norms", "quantized"
    style = {name: getattr(arguments, name) for name in (*styles, "convolutions")}
    program = functools.partial(generate, **style)
    if arguments.show:
        print(*map(program, seeds), sep="\n\n")
        return 0
    task = functools.partial(
        campaign.attempt, build_only=arguments.build, target=arguments.target, **style
    )
    done, start = [], time.monotonic()
    for outcome in campaign.outcomes(seeds, arguments.workers, arguments.limit, task):
        done.append(outcome)
        seconds = time.monotonic() - start
        if outcome.failure:
            print(f"seed {outcome.seed} {outcome.failure}\n{program(outcome.seed)}\n", flush=True)
        if len(done) % 100 == 0 and len(done) < len(seeds):
            print(f"after {seconds:.0f} s: {campaign.summary(done)}\n", flush=True)
        if arguments.budget and seconds > arguments.budget:
            break
    print(f"{campaign.summary(done)}\n{time.monotonic() - start:.0f} s")
    return int(any(outcome.failure for outcome in done))


if __name__ == "__main__":
    sys.exit(main())
