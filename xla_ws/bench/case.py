"""A benchmark case is a program with its contenders, and a suite is a list of cases."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from jax import Array

from xla_ws.bench.workloads.programs import Program
from xla_ws.judging import race


@dataclass(frozen=True)
class Case:
    name: str
    sizes: tuple[int, ...]
    program: Callable[..., Program]
    """Makes the arguments when they are needed. It must also work under `jax.eval_shape`."""
    flops: float | None = None
    tokens: int | None = None
    bytes: int | None = None
    """The least that it must read, if memory bounds it."""
    force: bool = False
    given: tuple[Any, ...] = ()
    """The arrays that `program` takes."""
    peers: Mapping[str, Callable[[], Program]] = field(default_factory=dict)
    """Other JAX functions of the same arguments."""
    yardsticks: Mapping[str, Callable[[], Program]] = field(default_factory=dict)
    """Functions of the same arguments that do like work for another result. They are only timed."""
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Other options of the backend, under each of which the program races too."""
    foreign: Mapping[str, Callable[..., Callable[..., Any] | None]] = field(default_factory=dict)
    """Each makes a contender of another framework for the arguments, if that is installed."""
    reference: Callable[[], Program] | None = None
    """The same function in less memory, for work that would not fit in f32."""
    sample: Callable[[Array], Array] | None = None
    """For work too large for plain XLA: the part of each array on which to check it."""
    is_too_large_for_xla: bool = False
    """Whether plain XLA is left out of the race. Its error is then that of the `reference`."""
    repeats: int = 1
    """How often one call does the work."""
    is_brief: bool = False
    """Whether it is one of many, and so compiles in parallel and is timed for shorter intervals."""
    interval: float | None = None
    """The seconds for which a contender is timed in each round, if not the usual ones."""

    def repeated(self, times: int) -> "Case":
        """Short work runs several times in a call, or the host would set its pace."""

        def again(program: Callable[[], Program]) -> Program:
            function, args = program()
            return race.repeated(function, times), args

        peers = {name: partial(again, peer) for name, peer in self.peers.items()}
        return replace(self, program=partial(again, self.program), peers=peers, repeats=times)


@dataclass(frozen=True)
class Suite:
    sizes: str
    """What the numbers in each case's `sizes` are. It heads their column."""
    cases: tuple[Case, ...]
    needs: tuple[str, ...] = ()
    """The optional packages that its cases import."""
    is_tuned: bool = False
    """Whether its cases are tuned first, and the result races the default options."""
    times_only_fused: bool = False
    """A case that is left to XLA is the same program as XLA's, and is not compiled or run."""
