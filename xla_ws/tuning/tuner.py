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
from xla_ws.launch.kinds import KINDS
from xla_ws.options import Options, own_settings
from xla_ws.selection.groups import FusionGroup, config_file, tuning_file
from xla_ws.targets.cards import Card
from xla_ws.tuning.compilers import Compilers
from xla_ws.tuning.trial import Trial
from xla_ws.tuning.worklist import estimates, identity, worklist
from xla_ws.utils import progress

_ROUNDS = 2
_WAVE = 16
"""Groups whose compilations overlap."""
_one_at_a_time = threading.Lock()


@dataclass
class Tuner:
    """Under `simulate` the kernels run on the simulator, and their times mean nothing."""

    path: Path
    options: Options
    lookup: Callable[[], Lookup]
    kinds: Collection[str] = tuple(KINDS)
    deadline: float = math.inf
    """On `time.monotonic`'s clock. No round starts after it."""
    measured: set[tuple[Key, ...]] = field(default_factory=set)
    _tried: set[tuple[Key, ...]] = field(default_factory=set)

    def run(self, modules: Sequence[Any]) -> None:
        """A verdict can change what is proposed, so it plans again until nothing is new."""
        while self._has_time and (groups := self._pending(modules)):
            store.check_writable(self.path)
            self._tried.update(group.keys for group in groups)
            self._measure(groups)

    def estimate(self, modules: Sequence[Any]) -> None:
        """Adds the cost model's entries for all that has none."""
        table: dict[Key, Entry] = {}
        for group in self.groups(modules):
            known = {key for key, x in zip(group.keys, group.entries, strict=True) if x}
            table |= {key: x for key, x in estimates(group).items() if key not in known}
        store.write(self.path, table)

    def groups(self, modules: Sequence[Any]) -> list[FusionGroup]:
        """The distinct groups that are worth an entry."""
        lookup = self.lookup()
        each = (x for module in modules for x in worklist(module, self.options, lookup, self.kinds))
        return list({identity(group): group for group in each}.values())

    @property
    def _has_time(self) -> bool:
        return time.monotonic() < self.deadline

    def _pending(self, modules: Sequence[Any]) -> list[FusionGroup]:
        groups = (x for x in self.groups(modules) if x.keys not in self._tried)
        return [group for group in groups if not all(x and x.is_final for x in group.entries)]

    def _measure(self, groups: Sequence[FusionGroup]) -> None:
        with contextlib.ExitStack() as stack, own_settings():
            threads = ThreadPoolExecutor(thread_name_prefix="xla_ws")
            stack.callback(threads.shutdown, cancel_futures=True)
            compilers = None
            if not self.options.simulate:
                compilers = stack.enter_context(contextlib.closing(Compilers()))
            bar = stack.enter_context(progress.bar(_ROUNDS * len(groups)))
            for wave in itertools.batched(groups, _WAVE):
                self._run_wave(wave, compilers, threads, bar)

    def _run_wave(
        self,
        wave: Sequence[FusionGroup],
        compilers: Compilers | None,
        threads: Executor,
        bar: progress.Bar,
    ) -> None:
        """Every group gets its first round before any gets its second."""
        trials = []
        for group in (x for x in wave if self._has_time):
            bar.describe(f"compiling {_name(group)}")
            with _carrying_on(group):
                trials.append(Trial(group, compilers, threads))
        for trial in trials:
            trial.wait_for_xla()
        while trials and self._has_time:
            trial = trials.pop(0)
            group = trial.group
            bar.describe(f"timing {_name(group)}")
            with _carrying_on(group):
                self._store(group, trial.next_round())
                skips_a_round = trial.is_done and group.keys not in self.measured
                bar.advance(_ROUNDS if skips_a_round else 1)
                self.measured.add(group.keys)
                if not trial.is_done:
                    trials.append(trial)

    def _store(self, group: FusionGroup, entries: Sequence[Entry]) -> None:
        """An entry that was final before the trial stays as it is."""
        pairs = zip(group.keys, group.entries, strict=True)
        final = {key for key, old in pairs if old and old.is_final}
        records = group.records(entries)
        store.write(self.path, {key: x for key, x in records.items() if key not in final})


def while_compiling(module: Any, options: Options, card: Card) -> None:
    """Tunes for `tune=True`, in a new thread, which the user's mesh and trace do not reach."""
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
            tuner.deadline = 0  # After an interrupt, the thread starts no further round.


def _name(group: FusionGroup) -> str:
    spec = group.fusions[0].spec
    return f"{spec.kind} {' x '.join(map(str, spec.sizes.values()))}"


@contextlib.contextmanager
def _carrying_on(group: FusionGroup) -> Iterator[None]:
    """Turns an error into a warning, so that one group cannot stop the others."""
    try:
        yield
    except (ConfigError, Warning):
        raise
    except Exception as error:
        source, cause = group.fusions[0].dots[0].locate(), str(error).strip().partition("\n")[0]
        message = f"xla_ws cannot tune the fusion at {source}: {cause or repr(error)}"
        warnings.warn(message, XlaWsWarning, stacklevel=1)
