"""Generates text from SmolLM2-135M-Instruct in plain JAX, in bf16 and with int8 weights.

It compares each step's logits with XLA's, and on a GPU it times both. It downloads the
model, and needs `pip install huggingface_hub safetensors "tokenizers>=1"`.
"""

import argparse
import json
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from jax import lax
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import xla_ws
from xla_ws import backend
from xla_ws.bench import reference
from xla_ws.judging import accuracy

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = "config.json", "model.safetensors", "tokenizer.json"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
SLOTS = 1024


def load(folder, config):
    """PyTorch's matrices, as they lie: a row for each output."""
    stored = load_file(folder / "model.safetensors")

    def under(prefix):
        names = (name for name in stored if name.startswith(prefix))
        return {name.split(".")[-2]: jnp.asarray(stored[name], jnp.bfloat16) for name in names}

    layers = [under(f"model.layers.{n}.") for n in range(config["num_hidden_layers"])]
    return {"layers": layers, **under("model.embed_tokens."), **under("model.norm.")}


def quantized(params):
    """Each projection becomes int8, with a scale for each output."""

    def quantize(w):
        scale = abs(w.astype(jnp.float32)).max(1, keepdims=True) / 127
        return jnp.round(w / scale).astype(jnp.int8), scale.astype(jnp.bfloat16)

    layers = jax.tree.map(lambda w: quantize(w) if w.ndim == 2 else w, params["layers"])
    return params | {"layers": layers}


def linear(x, w):
    if isinstance(w, tuple):
        levels, scale = w
        w = levels.astype(x.dtype) * scale
    return x @ w.T


def step(config, params, caches, token, position):
    """The logits of the next token, and the caches with this one in them."""
    head = config["hidden_size"] // config["num_attention_heads"]
    angle = position * config["rope_theta"] ** -(jnp.arange(0, head, 2) / head)
    cos, sin = jnp.cos(angle), jnp.sin(angle)

    def norm(x, gain):
        y = x.astype(jnp.float32)
        y *= lax.rsqrt((y * y).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return y.astype(x.dtype) * gain

    def rope(x):
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    x, updated = params["embed_tokens"][token][None], []
    for p, (keys, values) in zip(params["layers"], caches, strict=True):
        h = norm(x, p["input_layernorm"])
        q, k, v = (linear(h, p[f"{name}_proj"]).reshape(1, 1, -1, head) for name in "qkv")
        keys = lax.dynamic_update_slice_in_dim(keys, rope(k), position, 1)
        values = lax.dynamic_update_slice_in_dim(values, v, position, 1)
        y = jax.nn.dot_product_attention(rope(q), keys, values, mask=jnp.arange(SLOTS) <= position)
        x += linear(y.reshape(x.shape), p["o_proj"])
        h = norm(x, p["post_attention_layernorm"])
        x += linear(
            jax.nn.silu(linear(h, p["gate_proj"])) * linear(h, p["up_proj"]), p["down_proj"]
        )
        updated.append((keys, values))
    return linear(norm(x, params["norm"]), params["embed_tokens"])[0], updated


def generator(config, length):
    """A function that keeps the first `given` tokens of a text, and chooses the rest greedily."""
    head = config["hidden_size"] // config["num_attention_heads"]
    cache = jnp.zeros((1, SLOTS, config["num_key_value_heads"], head), jnp.bfloat16)

    def generate(params, text, given):
        def one_token(state, position):
            text, caches = state
            logits, caches = step(config, params, caches, text[position], position)
            token = jnp.where(position + 1 < given, text[position + 1], logits.argmax())
            return (text.at[position + 1].set(token), caches), logits

        caches = [(cache, cache)] * len(params["layers"])
        (text, _), logits = lax.scan(one_token, (text, caches), jnp.arange(length - 1))
        return text, logits

    return generate


def tokens_a_second(function, *args):
    jax.block_until_ready(function(*args))
    start = time.perf_counter()
    text, _ = jax.block_until_ready(function(*args))
    return (len(text) - 1) / (time.perf_counter() - start)


def main():
    has_gpu = backend.card_of(jax.local_devices()[0]) is not None
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64 if has_gpu else 4, help="how many to add")
    parser.add_argument("--model", type=Path, help="a folder with the model's files")
    arguments = parser.parse_args()
    folder = arguments.model or Path(snapshot_download(MODEL, allow_patterns=FILES))
    config = json.loads((folder / "config.json").read_text())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    prompt = tokenizer.encode(CHAT.format(arguments.prompt)).ids
    if arguments.tokens < 1 or len(prompt) + arguments.tokens > SLOTS:
        parser.error(f"the cache has room for 1 to {SLOTS - len(prompt)} tokens after this prompt")
    start = np.pad(prompt, (0, arguments.tokens)).astype(np.int32)
    generate, params = generator(config, len(start)), load(folder, config)

    for name, weights in (("bf16", params), ("int8", quantized(params))):
        with xla_ws.enabled(simulate=not has_gpu):
            ours = jax.jit(lambda *xs: generate(*xs)).lower(weights, start, 0).compile()
        xla = jax.jit(generate).lower(weights, start, 0).compile()
        text, logits = ours(weights, start, len(prompt))
        print(f"{name}: {tokenizer.decode(text[len(prompt) :].tolist())}")

        given = weights, text, len(text)  # The others follow our text, so that the logits compare.
        exact = jax.jit(reference.widened(generate))(*given)[1]
        errors = accuracy.contract(
            *(accuracy.distances(x, exact) for x in (logits, xla(*given)[1]))
        )
        print(f"Relative error of the logits: {errors.ours:.2e}, and {errors.xla:.2e} with XLA.")
        if not errors.holds:
            raise SystemExit("That is outside the numerics contract.")
        if has_gpu:
            rates = (tokens_a_second(function, *given) for function in (ours, xla))
            print("Tokens a second: {:.0f}, and {:.0f} with XLA.".format(*rates))
    print("Both are within the numerics contract.")


if __name__ == "__main__":
    main()
