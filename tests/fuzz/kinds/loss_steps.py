"""Losses with a low-rank term, a teacher, labels that a dot applies or a maximum from elsewhere."""

from tests.fuzz import softmaxes
from tests.fuzz.program import Integers, Normal
from tests.fuzz.steps import LARGEST, project

AFTER_THE_DOT = "{0}", "{0}", "{0} / 2", "{0} * 3 + 20", "{0} / 0.7", "10 * jnp.tanh({0} / 8)"


def loss(w, x):
    x = softmaxes.as_tokens(w, x)
    words = w.pick(*(n for n in softmaxes.VOCABULARIES if n * x.size // x.shape[-1] <= LARGEST))
    low, high = w.weighted({(0, words): 3, (-words // 4 - 1, words): 1, (-1, words + 2): 1})
    labels = w.input("labels", x.shape[:-1], "i32", Integers(low, high))
    finish = w.weighted({_by_a_dot: 2, _with_a_far_maximum: 3, _distilled: 4})
    y = finish(w, x, _logits(w, x, words), labels)
    y = w.let("loss", f"jnp.where({labels} < 0, 0, {y})") if w.chance(0.4) else y
    return w.let("loss", f"{y}.mean()") if w.chance(0.2) else y


def _logits(w, x, words):
    s = project(w, x, words)
    if w.chance(0.4):
        term = project(w, project(w, x, w.pick(1, 4, 8)), words)
        scale = w.pick("", " * 2", " * 0.3", " / 3", f" * {w.input('t', (), term.dtype)}")
        term = w.let("s", f"{term}{scale}")
        term = w.cast(term, s.dtype) if w.chance(0.8) else term
        biased = f"{s} + {w.input('b', (words,), s.dtype)}" if w.chance(0.3) else s
        s = w.let("s", w.pick(f"{biased} + {term}", f"{term} + {biased}"))
    s = w.cast(s, "f32") if w.chance(0.5) else s
    s = w.share(w.let("s", w.pick(*AFTER_THE_DOT).format(s)), 0.05)
    if words > 3 and w.chance(0.15):
        fill = w.pick("-inf", "-1e4", f"jnp.finfo({s.dtype}).min")
        s = w.let("s", f"jnp.where(jnp.arange({words}) < {words - 3}, {s}, {fill})")
    return w.cast(s, "f32") if w.chance(0.7) else s


def _targets(w, s, labels):
    hot = f"nn.one_hot({labels}, {s.shape[-1]}, dtype={w.pick(s.dtype, 'f32')})"
    return w.let("targets", w.pick(hot, hot, f"0.9 * {hot} + {0.1 / s.shape[-1]:.3g}"))


def _inner(w, a, b):
    forms = (
        f"jnp.einsum('btv,btv->bt', {a}, {b})",
        f"jnp.einsum('vtb,btv->tb', {b}.T, {a}).T",
        f"jax.vmap(jax.vmap(jnp.dot))({b}, {a})",
        f"({a}[..., None, :] @ {b}[..., None])[..., 0, 0]",
        f"({a} * {b}).sum(-1)",
    )
    return w.let("y", w.pick(*forms))


def _by_a_dot(w, x, s, labels):
    targets = _targets(w, s, labels)
    if w.chance(0.5):
        return w.let("loss", f"nn.logsumexp({s}, -1) - {_inner(w, targets, s)}")
    return w.let("loss", f"-{_inner(w, targets, w.let('logs', f'nn.log_softmax({s})'))}")


def _with_a_far_maximum(w, x, s, labels):
    """A barrier stands for a collective, and an input for what the other devices give."""
    top = f"lax.optimization_barrier(lax.stop_gradient({s}).max(-1, keepdims=True))"
    if w.chance(0.5):
        others = w.input("m", (*labels.shape, 1), s.dtype, Normal(2, 3))
        top = f"jnp.maximum({top}, lax.stop_gradient({others}))"
    top = w.let("m", top)
    shifted = w.let("s", f"{s} - {top}")
    total = w.let("l", f"lax.optimization_barrier(jnp.exp({shifted}).sum(-1, keepdims=True))")
    logs, targets = w.let("logs", f"{shifted} - jnp.log({total})"), _targets(w, s, labels)
    picked = f"jnp.take_along_axis({shifted}, {labels}[..., None], -1)"
    forms = (
        lambda: f"(jnp.log({total}) + {top})[..., 0] - {_inner(w, targets, s)}",
        lambda: f"(jnp.log({total}) - {picked})[..., 0]",
        lambda: f"-{_inner(w, targets, logs)}",
        lambda: f"((jnp.exp({shifted}) / {total} - {targets}) * {logs}).sum(-1)",
    )
    return w.let("loss", w.pick(*forms)())


def _distilled(w, x, s, labels):
    features = w.input("x", (*x.shape[:-1], w.pick(8, 24, 64)), None, Normal(w.pick(1, 4)))
    t = _logits(w, features, s.shape[-1])
    t = w.let("t", f"lax.stop_gradient({t})") if w.chance(0.9) else t
    heat = w.pick("", "", " / 2", " / 3")
    ours, theirs = (w.let("logs", f"nn.log_softmax({z}{heat})") for z in (s, t))
    p = w.let("p", w.pick(f"nn.softmax({t}{heat})", f"jnp.exp({theirs})"))
    forms = (
        lambda: f"-{_inner(w, p, ours)}",
        lambda: f"({p} * ({theirs} - {ours})).sum(-1)",
        lambda: f"({p} * (jnp.where({p} == 0, 0, jnp.log({p})) - {ours})).sum(-1)",
        lambda: f"(jnp.exp({ours}) * ({ours} - {theirs})).sum(-1)",
    )
    y = w.let("loss", w.pick(*forms)())
    return w.let("loss", f"{y} + {_by_a_dot(w, x, s, labels)}") if w.chance(0.4) else y
