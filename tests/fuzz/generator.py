"""From a seed to a whole program: steps, regions around them, and transformations of it all."""

import dataclasses

import numpy as np

from xla_ws.launch.kinds import KINDS

from . import ranges, softmaxes, steps
from .kinds import (
    attention_steps,
    convolution_steps,
    generation_steps,
    images,
    loss_steps,
    norm_steps,
    quantized_steps,
    ragged_steps,
)
from .program import Integers, Normal, Program
from .writer import Writer, listed

POLICIES = (
    *("nothing_saveable", "dots_saveable", "dots_with_no_batch_dims_saveable"),
    *("everything_saveable", "save_only_these_names('kept')"),
)
_DEEPEST = 2
_GRADIENT_SCALES = 1, 2**-6, 2**-11
"""Small gradients test the range of f16."""


def generate(seed, f32=False, **style):
    """With `f32`, the program computes in f32 or has f32 weights, and its data has f32's range.

    With `experts` it has ragged dots, and no NaN, since XLA spreads one to every group. With
    `generation` it has a few rows, stored weights and caches. With `losses`, most of its dots
    are heads, and with `attention` they are in the rarer forms of that. With `norms`, norms and
    residuals lie between its dots. With `quantized`, its dots are in 8 bits and it has no gradient.
    With `convolutions`, it works on images.
    """
    w = Writer(seed, f32, **style)
    is_differentiated = w.chance(0.1 if w.generates else 0.5) and not w.quantizes
    tokens = (generation_steps if w.generates else softmaxes).tokens
    first = images.images(w) if w.convolves else tokens(w)
    last = _body(w, w.share(first), w.weighted({1: 6, 2: 3, 3: 1}), is_differentiated)
    others = [x for x in w.scopes[0].shared if x != last and x not in w.inputs]
    outputs = [last, *(x for x in dict.fromkeys(others) if w.chance(0.3))]

    forward, w.scopes[0].lines = dataclasses.replace(w.scopes[0]), []
    parameters = list(w.inputs)
    function = w.define("forward", parameters, forward, f"[{listed(outputs)}]")
    if w.is_f32 and (precision := w.weighted({None: 6, "high": 1, "highest": 2})):
        function = f"jax.default_matmul_precision('{precision}')({function})"
    if is_differentiated:
        scale = _GRADIENT_SCALES[seed % len(_GRADIENT_SCALES)]
        function = _differentiated(w, function, parameters, outputs, scale)
    inputs = dict(w.inputs)
    if w.chance(0.07) and not w.is_ragged:  # JAX maps a ragged dot only if it maps every operand.
        function, inputs = _batched(w, function)
    w.write(f"program = {function}")

    if f32:
        inputs = ranges.distorted_inputs(w, inputs)
    floats = [x for x in inputs if x.is_float]
    poisoned = w.shuffled(floats)[: w.weighted({0: 15, 1: 4, 2: 1})]
    poison = {x: w.pick(np.nan, np.inf, -np.inf) for x in poisoned if not w.is_ragged}
    if is_differentiated:
        # A convolution may multiply its padding by a NaN or skip it. An activation's gradient then
        # turns that choice into finite numbers, which no reference can predict.
        poison = {x: odd for x, odd in poison.items() if not x.name.startswith("taps")}
    options = {"warp_specialize": w.chance(0.85), "deterministic": w.chance(0.2)}
    # Then XLA has some of what would be planned together. It may drop conversions to fp8 there.
    if w.chance(0.15) and not w.quantizes:
        kinds = (x for x in KINDS if w.convolves or x not in ("convolution", "variance"))
        options["kinds"] = w.shuffled(tuple(kinds))[: w.pick(1, 2)]
    source, sms = "\n".join(w.scopes[0].lines), w.pick(1, 3, 132)
    return Program(seed, source, inputs, poison, options, sms, w.is_f32)


def _body(w, x, count, is_differentiated):
    """`count` steps with a dot in each, and smaller ones between them."""
    large = {steps.dense: 4, steps.product: 0.7, softmaxes.attention: 5, softmaxes.loss: 2}
    large[softmaxes.recomputed] = 1
    regions = {_scan: 2.5, _checkpoint: 1, _vmap: 0.5, _cond: 0.5, _fori: 0.5, _jit: 0.3}
    if w.has_experts:
        large = {steps.dense: 1, ragged_steps.ragged: 3, ragged_steps.layer: 5}
        del regions[_vmap]
    if w.generates:
        large = {generation_steps.dense: 3, generation_steps.attention: 2}
    if w.has_losses:
        large = {steps.dense: 1, loss_steps.loss: 8}
    if w.has_attention:
        large = {steps.dense: 1, attention_steps.layers: 8}
    if w.has_norms:
        large = {steps.dense: 1, norm_steps.block: 8}
    if w.convolves:
        large = {steps.dense: 1, convolution_steps.block: 12}
    if w.quantizes:
        large = {quantized_steps.dense: 5, quantized_steps.by_blocks: 3}
        large |= {quantized_steps.transposed: 1, quantized_steps.attention: 2}
        large |= {quantized_steps.by_partial_sums: 2, quantized_steps.trained_head: 2}
        if w.is_ragged:
            large |= {quantized_steps.ragged: 8, quantized_steps.ragged_by_blocks: 8}
            del regions[_vmap]
    small = {steps.pointwise: 3, steps.view: 3, steps.reduction: 2, steps.normalization: 1}
    depth = len(w.scopes) - 1
    for _ in range(count):
        if w.chance(0.15):
            x = w.earlier(lambda y: y.size <= steps.LARGEST) or x
        if depth < _DEEPEST and w.chance(0.3 / (1 + depth)):
            inner = lambda y: _body(w, w.share(y), w.weighted({1: 5, 2: 1}), is_differentiated)
            x = w.weighted(regions)(w, x, inner, is_differentiated)
        else:
            x = w.weighted(large)(w, x)
        w.share(x)
        while w.chance(0.3):
            x = w.share(w.weighted(small)(w, x), 0.7)
    return x


def _rematerialized(w, function, in_a_loop=False):
    policy = f", policy=policies.{w.pick(*POLICIES)}" if w.chance(0.6) else ""
    cse = ", prevent_cse=False" if in_a_loop and w.chance(0.3) else ""
    return f"jax.checkpoint({function}{policy}{cse})"


def _call(w, x, inner, wrap):
    with w.scope() as scope:
        parameter = w.declare("x", x.shape, x.dtype)
        y = inner(parameter)
    result = w.declare("x", y.shape, y.dtype)
    function = w.define("block", [parameter], scope, f"checkpoint_name({y}, 'kept')")
    w.write(f"{result} = {wrap(function)}({x})")
    return result


def _checkpoint(w, x, inner, is_differentiated):
    return _call(w, x, inner, lambda function: _rematerialized(w, function))


def _jit(w, x, inner, is_differentiated):
    return _call(w, x, inner, lambda function: f"jax.jit({function})")


def _scan(w, x, inner, is_differentiated):
    with w.scope(length=w.pick(1, 2, 2, 3)) as scope:
        carry = w.declare("x", x.shape, x.dtype)
        y = steps.shaped_like(w, inner(carry), carry)
        stacked = w.pick(*scope.shared) if w.chance(0.25) else None
    scope.lines.insert(0, f"[{listed(scope.slices)}] = slices")
    function = w.define("layer", [carry, "slices"], scope, f"{y}, {stacked}")
    function = _rematerialized(w, function, in_a_loop=True) if w.chance(0.5) else function
    result = w.declare("x", x.shape, x.dtype)
    stack = stacked and w.share(w.declare("ys", (scope.length, *stacked.shape), stacked.dtype))
    extra = w.weighted({"": 6, ", reverse=True": 1, ", unroll=2": 1})
    arguments = f"{function}, {x}, [{listed(scope.slices.values())}], {scope.length}{extra}"
    w.write(f"{result}, {stack or '_'} = lax.scan({arguments})")
    return result


def _fori(w, x, inner, is_differentiated):
    with w.scope() as scope:
        turn, carry = w.declare("turn", (), "i32"), w.declare("x", x.shape, x.dtype)
        y = inner(w.let("x", f"{carry} + {turn}.astype({x.dtype}) / 4"))
        y = steps.shaped_like(w, y, carry)
    function = w.define("step", [turn, carry], scope, y)
    turns = 2 if is_differentiated else w.input("turns", (), "i32", Integers(0, 4))
    result = w.declare("x", x.shape, x.dtype)
    w.write(f"{result} = lax.fori_loop(0, {turns}, {function}, {x})")
    return result


def _cond(w, x, inner, is_differentiated):
    branches = []
    for step in (inner, lambda y: w.pick(steps.unary, steps.dense)(w, y)):
        with w.scope() as scope:
            parameter = w.declare("x", x.shape, x.dtype)
            y = steps.shaped_like(w, step(parameter), parameter)
        branches.append(w.define("branch", [parameter], scope, y))
    flag = w.input("flag", (), "bool", Normal(mean=0.8))
    result = w.declare("x", x.shape, x.dtype)
    w.write(f"{result} = lax.cond({flag}, {listed(branches)}, {x})")
    return result


def _vmap(w, x, inner, is_differentiated):
    if not x.shape or x.shape[0] > 4:
        x = w.let("x", f"{x}[None]")
    with w.scope(length=x.shape[0]) as scope:
        example = w.declare("x", x.shape[1:], x.dtype)
        y = inner(example)
    function = w.define("one", [example, *scope.slices], scope, y)
    result = w.declare("x", (x.shape[0], *y.shape), y.dtype)
    w.write(f"{result} = jax.vmap({function})({listed([x, *scope.slices.values()])})")
    return result


def _differentiated(w, forward, parameters, outputs, scale):
    floats = [x for x in parameters if x.is_float]
    wanted = floats if w.chance(0.6) else w.shuffled(floats)[: w.pick(1, 2, 3)]
    kind = w.weighted({"vjp": 10, "squares": 5, "sum": 1, "jvp": 1, "second": 0.5})
    like = lambda xs: f"[{listed(w.input('d', x.shape, x.dtype, Normal(scale)) for x in xs)}]"
    call, at = f"{forward}({listed(parameters)})", listed(wanted)
    with w.scope() as scope:
        w.write(f"f = lambda {at}: {call}")
        if kind == "vjp":
            w.write(f"outputs, pullback = jax.vjp(f, {at})")
            primals = "outputs, " if w.chance(0.7) else ""
            result = f"{primals}pullback({like(outputs)})"
        elif kind == "jvp":
            result = f"jax.jvp(f, [{at}], {like(wanted)})"
        else:
            term = "y.astype(f32)" if kind == "sum" else "y.astype(f32) ** 2 / 8"
            w.write(f"total = lambda xs: {scale} * sum(jnp.sum({term}) for y in f(*xs))")
            result = f"jax.{w.pick('grad', 'value_and_grad')}(total)([{at}])"
            if kind == "second":
                result = f"jax.jvp(jax.grad(total), [[{at}]], [{like(wanted)}])"
    return w.define("derivatives", w.inputs, scope, result)


def _batched(w, function):
    axes = [0 if not i or w.chance(0.4) else None for i in range(len(w.inputs))]
    inputs = {
        x if axis is None else dataclasses.replace(x, shape=(2, *x.shape)): distribution
        for (x, distribution), axis in zip(w.inputs.items(), axes, strict=True)
    }
    return f"jax.vmap({function}, {tuple(axes)})", inputs
