"""Measures one fusion group. Each kernel races its rivals, and then the winners race XLA."""

import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass

import jax
from absl import logging
from jax import Array

from xla_ws.configs.entry import Entry
from xla_ws.errors import BuildError, XlaWsWarning
from xla_ws.fusion.spec import Fusion
from xla_ws.judging import race
from xla_ws.launch.choice import Choice
from xla_ws.launch.host.code import Function
from xla_ws.selection import choose
from xla_ws.selection.groups import FusionGroup
from xla_ws.selection.verdict import names_of
from xla_ws.tuning import candidates
from xla_ws.tuning.compilers import Compiled, Compilers
from xla_ws.tuning.extracted_module import Executable, ExtractedModule, executable, function_of
from xla_ws.tuning.judge import Judge, if_it_fits
from xla_ws.tuning.worklist import modelled

_HEAT = 5, 0.015
_FINAL = 7, 0.03
"""Rounds, and the seconds of each."""
_NOISE = 1.01
"""What a rival must win by, against the cost model's choice or against XLA."""
_PLAIN_MARGIN = 1.05
"""The same for a kernel that saves no pass. XLA suits a dot to its neighbours, untimed here."""
_OUT_OF_REACH = 1.15
"""No neighbour will win if a kernel takes this many times XLA's time."""


@dataclass(frozen=True, eq=False)
class _Runner:
    """A compiled candidate. Its executable runs `function` several times."""

    choice: Choice
    function: Function
    executable: Executable

    def __call__(self, *arguments: Array) -> list[Array]:
        return self.executable(*arguments)[0]


class Trial:
    """Its compilations start at once. With no `compilers`, kernels run on the simulator."""

    def __init__(self, group: FusionGroup, compilers: Compilers | None, threads: Executor) -> None:
        self.group, self._compilers, self._threads = group, compilers, threads
        self._module, choices = ExtractedModule(group), modelled(group)
        self._repeats = race.repeats_for(sum(x.time for x in choices)) if compilers else 1
        self._defaults: list[_Runner] = []
        """For each fusion, the kernel that a rival has to beat clearly."""
        self._leaders: list[_Runner] = []
        """For each fusion, the fastest kernel so far."""
        self._pending = [self._submit(candidates.tiles(x)) for x in choices]
        xla, exact, types = self._module.xla, self._module.exact, self._module.types
        self._xla = threads.submit(
            executable, xla, types, self._repeats, None, self._module.updated
        )
        self._as_written = threads.submit(executable, xla, types, 1, race.AS_WRITTEN)
        self._exact = threads.submit(executable, exact, types, 1, race.UNTUNED)
        self._finals: dict[tuple[_Runner, ...], tuple[float, float | None]] = {}
        self._failure: Exception | None = None
        self.is_done = False

    def wait_for_xla(self) -> None:
        """XLA autotunes on the GPU, so nothing can be timed meanwhile."""
        wait((self._xla, self._as_written, self._exact))

    def next_round(self) -> list[Entry]:
        """Races the tiles, or else the winners' neighbours. Gives an entry for each fusion."""
        arguments, is_first = self._module.arguments(), not self._leaders
        fields = [list(filter(None, self._threads.map(self._runner, x))) for x in self._pending]
        if is_first:
            if not all(fields):
                raise BuildError(f"none of its kernels compiles: {self._failure}")
            self._defaults = [field[0] for field in fields]
            self._leaders = self._defaults.copy()
        if not self._run_heats(fields, arguments):
            self.is_done = True
            return [Entry("xla", {}, "measured", note="no kernel met the contract")] * len(fields)

        ours, theirs = self._final(arguments, if_it_fits(self._xla, arguments) is not None)
        wins = theirs is None or self._beats(ours, theirs)
        is_in_reach = wins or (theirs is not None and ours < _OUT_OF_REACH * theirs)
        self.is_done = not (is_first and is_in_reach)
        if not self.is_done:
            self._pending = [
                self._submit(candidates.neighbours(x.choice)[1:]) for x in self._leaders
            ]
        if self.group.fusions[0].baseline.fuses_into_consumer:  # In its program, XLA's is faster.
            wins, theirs = False, None
        return self._entries("kernel" if wins else "xla", ours, theirs)

    def _run_heats(self, fields: Sequence[Sequence[_Runner]], arguments: Sequence[Array]) -> bool:
        """Picks each fusion's leader. Returns false if a fusion has no kernel that is right."""
        judge = Judge(self._module, arguments, self._as_written, self._exact, self._leaders)
        for n, field in enumerate(fields):
            # The cost model's choice races in both rounds, so one disturbed round cannot oust it.
            rivals = dict.fromkeys((self._defaults[n], self._leaders[n], *field))
            right = [x for x in rivals if self._is_right(judge, n, x)]
            if not right:
                return False
            self._defaults[n], self._leaders[n] = right[0], self._winner(n, right, arguments)
        return True

    def _beats(self, ours: float, theirs: float) -> bool:
        saves_a_pass = any(x.baseline.saves_a_pass for x in self.group.fusions)
        margin = _NOISE if saves_a_pass else _PLAIN_MARGIN
        return ours * margin < theirs or choose.bounds_memory(self.group.fusions, self.group.card)

    def _entries(self, run: str, ours: float, theirs: float | None) -> list[Entry]:
        basis = "measured" if self.is_done else "partial"
        copies = names_of(self._module.copies)
        return [
            Entry(run, x.choice.parameters.to_dict(), basis, ours, theirs, copies=copies)
            for x in self._leaders
        ]

    def _submit(self, choices: Iterable[Choice]) -> list[tuple[Choice, Future[Compiled] | None]]:
        return [(x, self._compilers.submit(x) if self._compilers else None) for x in choices]

    def _runner(self, pending: tuple[Choice, Future[Compiled] | None]) -> _Runner | None:
        wanted, future = pending
        try:
            parameters, binary = future.result() if future else (wanted.parameters, None)
            built = wanted.with_parameters(parameters)
            function = function_of(built, binary)
            types, updated = _types(built.fusion), built.fusion.spec.overwritten
            repeated = executable(function, types, self._repeats, race.UNTUNED, updated)
        except Exception as error:
            logging.info("xla_ws does not try %s: %s", wanted.parameters, error)
            self._failure = error
            return None
        return _Runner(built, function, repeated)

    def _is_right(self, judge: Judge, n: int, rival: _Runner) -> bool:
        """Whether it meets the contract in a leader's place. If not, this warns."""
        verdict = judge.verdict([*self._leaders[:n], rival, *self._leaders[n + 1 :]])
        if not verdict.holds:
            source, parameters = rival.choice.fusion.dots[0].locate(), rival.choice.parameters
            message = f"xla_ws drops {parameters} for the fusion at {source}: {verdict}"
            warnings.warn(message, XlaWsWarning, stacklevel=1)
        return verdict.holds

    def _winner(self, n: int, field: Sequence[_Runner], arguments: Sequence[Array]) -> _Runner:
        """The first, unless another is clearly faster."""
        if len(field) == 1:
            return field[0]
        values = self._module.values(self._leaders, arguments)
        inputs = [values[x] for x in self.group.fusions[n].inputs]
        times = _seconds([x.executable for x in field], inputs, *_HEAT)
        return field[times.index(min(times))] if min(times) * _NOISE < times[0] else field[0]

    def _final(self, arguments: Sequence[Array], has_xla: bool) -> tuple[float, float | None]:
        """The leaders' time, and XLA's. The same leaders race once."""
        leaders = tuple(self._leaders)
        if leaders not in self._finals:
            whole = self._module.ours([x.function for x in leaders])
            types, updated = self._module.types, self._module.updated
            contenders = [executable(whole, types, self._repeats, None, updated)]
            if has_xla:
                contenders.append(self._xla.result())
            times = [x / self._repeats for x in _seconds(contenders, arguments, *_FINAL)]
            self._finals[leaders] = times[0], times[1] if has_xla else None
        return self._finals[leaders]


def _types(fusion: Fusion) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in fusion.inputs]


def _seconds(
    contenders: Sequence[Executable], arguments: Sequence[Array], rounds: int, each: float
) -> list[float]:
    named = {str(n): contender for n, contender in enumerate(contenders)}
    return [x.seconds for x in race.race(named, arguments, rounds=rounds, seconds=each).values()]
