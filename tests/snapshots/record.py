"""What is recorded of one program. Names and comments in its kernels do not count."""

import ast
import collections
import hashlib
import json
import re

import jax
import numpy as np

import xla_ws
from xla_ws import options
from xla_ws.configs.keys.key import Key
from xla_ws.launch import build

from . import programs


def report_of(make):
    function, types, given = make()
    return xla_ws.inspect(function, *types, target="h100", strict=True, **given)


def readable_kernels(make):
    """Each kernel's source by its name, with no path in its comments."""
    report = report_of(make)
    return {
        name: re.sub(r"# /\S*/(tests/\S+):\d+", r"# \1", bound.kernel.source)
        for bound, name in report.kernel_names().items()
    }


def of(program):
    """A line for each distinct fusion, and all the text that the digests in those stand for."""
    report = report_of(programs.every()[program])
    lines, texts = collections.Counter(), {}
    for fused, fields in zip(report.fusions, report.to_dict()["fusions"], strict=True):
        if fused.bound not in texts:
            texts[fused.bound] = {
                "expression": fields["expression"],
                "source": without_names(fused.bound.kernel.source),
                "wrapper": _host_wrapper(fused),
            }
        fusion, key = fused.choice.fusion, {"card": None, "kind": fields["kind"], **fields["sizes"]}
        if fusion.dots:
            key = Key.of(fusion, fused.choice.card).to_dict()
        times = fields["estimated_seconds"], fields["estimated_xla_seconds"]
        parts = (
            json.dumps(list(key.values())[1:]),
            ",".join(str(int(x)) for x in fields["parameters"].values()),
            "{:.4g}s/{:.4g}s".format(*times),
            *(f"{name}={_digest(text)}" for name, text in texts[fused.bound].items()),
        )
        lines[" ".join(parts)] += 1
    summary = [f"{count} x {line}" for line, count in lines.items()]
    details = (text for parts in texts.values() for text in parts.values())
    return [*summary, f"{len(report.skipped)} left to XLA"], "\n\n".join(details) + "\n"


def without_names(source):
    """The source with no comment, and with each function's variables numbered as they appear."""
    module = ast.parse(source)
    functions = [x for x in module.body if isinstance(x, ast.FunctionDef)]
    function_names = {x.name: f"function{n}" for n, x in enumerate(functions)}
    for function in functions:
        if ast.get_docstring(function):
            del function.body[0]
        function.name = function_names[function.name]
        _rename_variables(function, dict(function_names))
    return ast.unparse(functions)


def _rename_variables(function, names):
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            node.arg = names.setdefault(node.arg, f"v{len(names)}")
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.setdefault(node.id, f"v{len(names)}")
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)


def _host_wrapper(fused):
    """The jaxpr of all that XLA runs around the kernel, and its constants."""
    launched = fused.choice.launched
    function = build.as_function(fused.bound, None, launched.wrapper)
    with options.own_settings():
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in launched.whole.inputs]
        jaxpr = jax.make_jaxpr(function)(*types)
    text = re.sub(r"callback=.*", "callback", str(jaxpr))
    text = re.sub(r"<function \S+ at 0x\w+>", "<function>", text)
    return "\n".join((text, *(str(np.asarray(x).tolist()) for x in jaxpr.consts)))


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:8]
