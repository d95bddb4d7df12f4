"""Trains a byte-level GPT with the backend and without, and compares the loss curves.

Rounding makes any two runs drift apart. The backend's curve must stay as close to plain JAX's as
that of another seed does. It needs Optax. With no GPU, try `--size tiny --steps 20`.
"""

import argparse
import csv
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import xla_ws
from xla_ws import backend
from xla_ws.bench.models import gpt2
from xla_ws.judging.race import UNTUNED

SIZES = {
    "small": gpt2.Config(batch=32, seq=256, layers=4, width=256, heads=4, vocab=256),
    "tiny": gpt2.Config(batch=2, seq=128, layers=1, width=64, heads=2, vocab=256),
}
DTYPES = {"bf16": jnp.bfloat16, "f32": jnp.float32}
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))


def start(config, seed):
    params = gpt2.init(config, jax.random.key(seed), jnp.float32)
    return params, OPTIMIZER.init(params)


def step(config, dtype, state, batch):
    def mean_loss(params):
        weights = jax.tree.map(lambda p: p.astype(dtype), params)
        return gpt2.losses(config, weights, batch[:, :-1], batch[:, 1:]).mean()

    params, moments = state
    loss, gradient = jax.value_and_grad(mean_loss)(params)
    updates, moments = OPTIMIZER.update(gradient, moments)
    return (optax.apply_updates(params, updates), moments), loss


def compile_all(config, dtype, simulate):
    """`start`, and `step` without the backend and with it. Nothing is timed, so none is tuned."""
    begin = jax.jit(functools.partial(start, config))
    update = jax.jit(functools.partial(step, config, dtype))
    types = begin.eval_shape(0), jax.ShapeDtypeStruct((config.batch, config.seq + 1), jnp.int32)
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(x.compile, UNTUNED) for x in (begin.lower(0), update.lower(*types))]
        with (
            xla_ws.enabled(force=True, strict=True, simulate=simulate),
            backend.recording() as seen,
        ):
            ours = update.lower(*types).compile(UNTUNED)
    print(f"{len(seen[-1].fusions)} fusions run on the {'simulator' if simulate else 'GPU'}.")
    return *(future.result() for future in futures), ours


def read_text(path, least):
    try:
        text = path.read_bytes() if path else "".join(topics.values()).encode()
    except OSError as error:
        raise SystemExit(f"{path}: {error.strerror}") from None
    if len(text) < least:
        raise SystemExit(f"{path}: it has {len(text)} bytes, and training needs {least}")
    return np.frombuffer(text, np.uint8)


def save(path, curves):
    try:
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["step", *curves])
            for number, losses in enumerate(zip(*curves.values(), strict=True), start=1):
                writer.writerow([number, *losses])
    except OSError as error:
        raise SystemExit(f"{path}: {error.strerror}") from None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own help topics")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument(
        "--dtype", choices=DTYPES, default="bf16", help="what the model computes in"
    )
    parser.add_argument(
        "--save", metavar="FILE", type=Path, help="write every step's losses as CSV"
    )
    arguments = parser.parse_args()
    config, steps = SIZES[arguments.size], arguments.steps
    if steps < 1:
        raise SystemExit(f"--steps must be at least 1, not {steps}")
    text = read_text(arguments.text, config.seq + 1)
    windows = np.lib.stride_tricks.sliding_window_view(text, config.seq + 1)
    simulate = backend.card_of(jax.local_devices()[0]) is None
    begin, plain, ours = compile_all(config, DTYPES[arguments.dtype], simulate)

    def train(update, seed):
        """The seed picks the weights and the batches."""
        state, curve = begin(seed), []
        for rows in np.random.default_rng(seed).integers(len(windows), size=(steps, config.batch)):
            state, loss = update(state, windows[rows].astype(np.int32))
            curve.append(loss)
        return np.array(jax.device_get(curve))

    curves = {"xla_ws": train(ours, 0), "XLA": train(plain, 0), "XLA, seed 1": train(plain, 1)}
    print("step", *(f"{name:>12}" for name in curves))
    for i in np.unique(np.linspace(0, steps - 1, 7, dtype=int)):
        print(f"{i + 1:4}", *(f"{curve[i]:12.4f}" for curve in curves.values()))
    if arguments.save:
        save(arguments.save, curves)
    by_backend, by_seed = (
        np.sqrt(np.mean((curves[name] - curves["XLA"]) ** 2)) for name in ("xla_ws", "XLA, seed 1")
    )
    print(
        f"RMS distance from XLA's curve: {by_backend:.2e} with xla_ws, {by_seed:.2e} with seed 1."
    )
    if not by_backend <= by_seed:
        raise SystemExit("The backend changes the curve more than a seed does.")
    print("The backend changes the curve no more than a seed does.")


if __name__ == "__main__":
    main()
