"""Fuses a small gated MLP, prints the report, and checks the result against XLA's."""

import jax
import jax.numpy as jnp

import xla_ws
from xla_ws.backend import card_of
from xla_ws.bench import reference
from xla_ws.judging import accuracy, race


def mlp(x, gate, up, down):
    return x + (jax.nn.silu(x @ gate) * (x @ up)) @ down


def main():
    device = jax.local_devices()[0]
    on_gpu = card_of(device) is not None
    tokens, width, hidden = (16384, 1024, 2816) if on_gpu else (4096, 512, 1024)
    keys = jax.random.split(jax.random.key(0), 4)
    x = jax.random.normal(keys[0], (tokens, width))
    shapes = (width, hidden), (width, hidden), (hidden, width)
    weights = [
        jax.random.normal(k, s) * s[0] ** -0.5 for k, s in zip(keys[1:], shapes, strict=True)
    ]
    args = [array.astype(jnp.bfloat16) for array in (x, *weights)]

    print(xla_ws.inspect(mlp, *args), end="\n\n")
    if on_gpu:
        print(f"Running on the {device.device_kind}.")
    else:
        print("There is no GPU here: the kernel runs on the simulator, and is not timed.")

    xla = jax.jit(mlp).lower(*args).compile()
    with xla_ws.enabled(simulate=not on_gpu, strict=True):
        ours = jax.jit(mlp).lower(*args).compile()

    exact = jax.jit(reference.widened(mlp))(*args)
    errors = accuracy.contract(*(accuracy.distances(f(*args), exact) for f in (ours, xla)))
    print(
        f"Relative error against float32: {errors.ours:.2e} with xla_ws, {errors.xla:.2e} with XLA."
    )
    if not errors.holds:
        raise SystemExit("That is outside the numerics contract.")
    if on_gpu:
        times = {name: t.seconds for name, t in race.race({"ours": ours, "xla": xla}, args).items()}
        print(
            f"Time: {times['ours'] * 1e3:.3f} ms with xla_ws, {times['xla'] * 1e3:.3f} ms with XLA "
            f"({times['xla'] / times['ours']:.2f}x)."
        )


if __name__ == "__main__":
    main()
