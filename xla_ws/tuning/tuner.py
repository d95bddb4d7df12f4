"""Runs the trials of all that a file lacks, and stores each result as soon as it is known."""

import contextlib
import itertools
import math
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xla_ws.configs import store
from xla_ws.configs.entry import Entry
from xla_ws.configs.keys.key import Key
from xla_ws.configs.lookup import Lookup
from xla_ws.errors import ConfigError, XlaWsWarning
from xla_ws.options import KINDS, Options, own_settings
from xla_ws.selection.groups import FusionGroup, config_file, tuning_file
from xla_ws.targets.cards import Card
from xla_ws.tuning.compilers import Compilers
from xla_ws.tuning.trial import Trial
from xla_ws.tuning.worklist import agenda, estimates, identity
from xla_ws.utils import progress

_WAVE = 16
"""Offers whose compilations overlap."""
_one_at_a_time = threading.Lock()


@dataclass
class Tuner:
    """Under `simulate` the kernels run on the simulator, and their times mean nothing."""

    path: Path
    options: Options
    lookup: Callable[[], Lookup]
    kinds: Collection[str] = KINDS
    deadline: float = math.inf
    """On `time.monotonic`'s clock. No round starts after it."""
    measured: set[tuple[Key, ...]] = field(default_factory=set)
    _tried: set[tuple[Key, ...]] = field(default_factory=set)

    def run(self, modules: Sequence[Any]) -> None:
        """A verdict can change what is offered, so it plans again until nothing is new."""
        while self._has_time and (offers := self._pending(modules)):
            store.check_writable(self.path)
            self._tried.update(offer.keys for offer in offers)
            with contextlib.ExitStack() as stack, own_settings():
                threads = ThreadPoolExecutor(thread_name_prefix="xla_ws")
                stack.callback(threads.shutdown, cancel_futures=True)
                compilers = None if self.options.simulate else Compilers()
                stack.callback(compilers.close if compilers else lambda: None)
                bar = stack.enter_context(progress.bar(2 * len(offers)))
                for wave in itertools.batched(offers, _WAVE):
                    self._run_wave(wave, compilers, threads, bar)

    def estimate(self, modules: Sequence[Any]) -> None:
        """Adds the cost model's entries for all that has none."""
        table: dict[Key, Entry] = {}
        for offer in self.offers(modules):
            known = {key for key, x in zip(offer.keys, offer.entries, strict=True) if x}
            table |= {key: x for key, x in estimates(offer).items() if key not in known}
        store.write(self.path, table)

    def offers(self, modules: Sequence[Any]) -> list[FusionGroup]:
        lookup = self.lookup()
        each = (x for module in modules for x in agenda(module, self.options, lookup, self.kinds))
        return list({identity(offer): offer for offer in each}.values())

    @property
    def _has_time(self) -> bool:
        return time.monotonic() < self.deadline

    def _pending(self, modules: Sequence[Any]) -> list[FusionGroup]:
        offers = (x for x in self.offers(modules) if x.keys not in self._tried)
        return [offer for offer in offers if not all(x and x.is_final for x in offer.entries)]

    def _run_wave(
        self,
        wave: Sequence[FusionGroup],
        compilers: Compilers | None,
        threads: Executor,
        bar: progress.Bar,
    ) -> None:
        """Every offer gets its first round before any gets its second."""
        trials = []
        for offer in (x for x in wave if self._has_time):
            bar.describe(f"compiling {_name(offer)}")
            with _carrying_on(offer):
                trials.append(Trial(offer, compilers, threads))
        for trial in trials:
            trial.wait_for_xla()
        while trials and self._has_time:
            offer = (trial := trials.pop(0)).offer
            bar.describe(f"timing {_name(offer)}")
            with _carrying_on(offer):
                pairs = zip(offer.keys, offer.entries, strict=True)
                final = {key for key, old in pairs if old and old.is_final}
                results = offer.records(trial.next_round())
                store.write(self.path, {key: x for key, x in results.items() if key not in final})
                bar.advance(2 if trial.is_done and offer.keys not in self.measured else 1)
                self.measured.add(offer.keys)
                trials += [] if trial.is_done else [trial]


def while_compiling(module: Any, options: Options, card: Card) -> None:
    """In a new thread, which the user's mesh and trace do not reach."""
    path = tuning_file(options)
    tuner = Tuner(path, options, lambda: Lookup.everywhere(card, config_file(options)))
    with _one_at_a_time, ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(tuner.run, [module]).result()
        except ConfigError as error:
            if options.configs:
                raise
            warnings.warn(f"xla_ws does not tune: {error}", XlaWsWarning, stacklevel=1)
        finally:
            tuner.deadline = 0


def _name(offer: FusionGroup) -> str:
    spec = offer.fusions[0].spec
    return f"{spec.kind} {' x '.join(map(str, spec.sizes.values()))}"


@contextlib.contextmanager
def _carrying_on(offer: FusionGroup) -> Iterator[None]:
    try:
        yield
    except (ConfigError, Warning):
        raise
    except Exception as error:
        source, cause = offer.fusions[0].dots[0].locate(), str(error).strip().partition("\n")[0]
        message = f"xla_ws cannot tune the fusion at {source}: {cause or repr(error)}"
        warnings.warn(message, XlaWsWarning, stacklevel=1)
