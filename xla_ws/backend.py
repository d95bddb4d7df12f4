"""Turns the backend on and off, and decides for each module whether it applies."""

import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from absl import logging

from xla_ws import compatibility, jax_internals, module_cache
from xla_ws.configs import store
from xla_ws.errors import LimitError, XlaWsError, XlaWsWarning
from xla_ws.hlo import limits, ragged_on_cpu, walk
from xla_ws.jax_internals import Lowering, Rewrite
from xla_ws.launch.kinds import KINDS
from xla_ws.options import Options, active, is_simulating, parse
from xla_ws.report import dump
from xla_ws.report.report import Report
from xla_ws.rewriter import ModuleRewriter
from xla_ws.selection.groups import config_file
from xla_ws.targets import cards
from xla_ws.targets.cards import DEFAULT_CARD, Card
from xla_ws.tuning import tuner
from xla_ws.utils import collector

_listeners: list[Callable[[Report], None]] = []

_generation: Any = jax.make_user_context(None)
"""Part of the key of every cache in JAX. A new value invalidates all that they hold."""


def register(**options: Any) -> None:
    """Turns the backend on for every `jax.jit` from here on, in every thread.

    The options are `target`, `simulate`, `force`, `strict`, `kinds`, `warp_specialize`,
    `deterministic`, `narrow_float32`, `configs`, `tune` and `dump_to`. A second call replaces them.
    """
    _switch_to(_prepare("register", options))


def unregister() -> None:
    """Undoes `register`."""
    _switch_to(None)


def enabled(**options: Any) -> contextlib.AbstractContextManager[None]:
    """Turns the backend on for one block, in this thread. It takes the options of `register`."""
    return active(_prepare("enabled", options))


@contextlib.contextmanager
def recording() -> Iterator[list[Report]]:
    """Collects the report of every module with a dot or a convolution, in any thread."""
    reports: list[Report] = []

    def listener(report: Report) -> None:
        reports.append(report)

    _listeners.append(listener)
    try:
        yield reports
    finally:
        _listeners.remove(listener)


def parse_options(given: Mapping[str, Any]) -> Options:
    """Checks the options of `register`. Raises `OptionError`."""
    return parse(given, KINDS)


def card_of(device: Any) -> Card | None:
    """The description of a device, if it is one of NVIDIA's GPUs that there are kernels for."""
    # An AMD GPU has a name such as "gfx942" here.
    version = re.fullmatch(r"(\d+)\.(\d)", str(getattr(device, "compute_capability", "")))
    if version is None:
        return None
    capability = int(version[1] + version[2])
    shared_memory = getattr(device, "shared_memory_per_block_optin", None)
    return cards.describe(device.device_kind, capability, device.core_count, shared_memory)


def _prepare(caller: str, given: dict[str, Any]) -> Options:
    options = parse_options(given)
    compatibility.check()
    if path := config_file(options):
        store.read(path)
    if options.dump_to:
        dump.prepare(options.dump_to)
    if jax_internals.is_staging():
        warnings.warn(
            f"xla_ws.{caller}() inside a traced function does not apply to that function: options "
            "are read when the outermost jax.jit is lowered. Move it around the call.",
            XlaWsWarning,
            stacklevel=3,
        )
    jax_internals.install_hook(_current_rewrite)
    if options.simulate:
        jax_internals.keep_ragged_dots(is_simulating)
    return options


def _switch_to(options: Options | None) -> None:
    """Sets the options of every thread.

    A call takes its cache key when it starts, and is lowered later. One that is under way now may
    store what it compiles with the new options under the old key, so that key must not come back.
    """
    if options is active.get_global():
        return
    was_busy = jax_internals.is_any_call_under_way()
    active.set_global(options)
    if was_busy or jax_internals.is_any_call_under_way():
        _generation.set_global(object())


def _current_rewrite() -> Rewrite | None:
    options = active.value
    return None if options is None else _rewrite_under(options)


@functools.cache
def _rewrite_under(options: Options) -> Rewrite:
    """One function for each set of options, since the hook keeps its results by function."""

    def for_xla(lowering: Lowering) -> Any:
        module = rewrite(options, lowering)
        is_simulated_on_a_cpu = options.simulate and tuple(lowering.platforms) == ("cpu",)
        return ragged_on_cpu.expanded(module) if is_simulated_on_a_cpu else module

    return for_xla


def rewrite(options: Options, lowering: Lowering) -> Any:
    """The module that XLA is to compile."""
    if lowering.for_export or not walk.all_dots(lowering.module):
        return lowering.module
    if (card := _card_for(options, lowering)) is None:
        return lowering.module
    # A host that fell back alone would compile another program than the rest, and they could hang.
    has_peers = jax.process_count() > 1
    options = dataclasses.replace(options, strict=options.strict or has_peers).under(lowering.flags)
    try:
        limits.check_module(lowering.module)
        if options.tune:
            _tune(options, card, lowering)
        slot = module_cache.slot_for(lowering, options, card)
        if slot and not _listeners and (known := slot.read()):
            return known
        with collector.seldom():
            rewriter = ModuleRewriter(lowering.module, options, card, lowering.host_callbacks)
            report = rewriter.splice(lowering.platforms[0])
            is_changed = report.fusions or rewriter.is_faster
            module = rewriter.finish() if is_changed else lowering.module
    except LimitError as error:
        _log_once(f"one is past a limit: {error}")
        return lowering.module
    except Exception as error:
        if has_peers:
            error.add_note("With several processes, xla_ws does not fall back to XLA on one host.")
        if options.strict or isinstance(error, XlaWsError | Warning):
            raise
        message = f"xla_ws leaves a whole program to XLA after an internal error: {error!r}"
        warnings.warn(message, XlaWsWarning, stacklevel=1)
        return lowering.module
    if slot and not rewriter.has_met_an_error:
        slot.write(module)
    lowering.host_callbacks[:] = rewriter.module.host_callbacks
    for listener in _listeners.copy():
        listener(report)
    return module


def _tune(options: Options, card: Card, lowering: Lowering) -> None:
    if obstacle := cannot_time(options, card, lowering.device):
        warnings.warn(f"xla_ws does not tune: {obstacle}", XlaWsWarning, stacklevel=1)
    else:
        tuner.while_compiling(lowering.module, options, card)


def cannot_time(options: Options, card: Card, runs_on: Any = None) -> str | None:
    """Why this process cannot tune for a card, or for a program's device, if it cannot."""
    device = jax.local_devices()[0]
    present = card_of(device)
    if options.simulate or not present or present.name != card.name:
        where = "the simulator" if options.simulate else device.device_kind
        return f"kernels would have to run on the {card.name.upper()}, and the device is {where}"
    if runs_on is not None and runs_on.device_kind != device.device_kind:
        return f"the program runs on {runs_on.device_kind}, and the tuner on {device.device_kind}"
    if jax.process_count() > 1:
        return "hosts must agree on their programs: tune on one, and give all the file"
    return None


def _card_for(options: Options, lowering: Lowering) -> Card | None:
    """The card to plan for. If there is none, logs why."""
    present = card_of(lowering.device)
    card = cards.targeted(options.target, present)
    platform, *others = lowering.platforms
    if others:
        _log_once("it is lowered for several platforms")
    elif options.simulate:
        return card or DEFAULT_CARD
    elif platform != "cuda":
        _log_once(f"the platform is {platform}, not CUDA (simulate=True runs kernels here)")
    elif not present and getattr(lowering.device, "platform", None) == "gpu":
        _log_once(f"the GPU is {lowering.device.device_kind}, for which there are no kernels")
    elif card and present and not present.architecture.runs(card.architecture):
        _log_once(f"the GPU is {lowering.device.device_kind}, which cannot run {card.name} kernels")
    elif not card:
        _log_once('no GPU is present (target="h100" lowers for one all the same)')
    else:
        return card
    return None


@functools.cache
def _log_once(reason: str) -> None:
    logging.warning("xla_ws leaves programs to XLA: %s", reason)
