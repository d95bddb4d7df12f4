"""Each fusion's block-level parameters, for those that pay."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from xla_ws import dtypes
from xla_ws.configs.entry import Entry, field_error
from xla_ws.emitters.parameters import BlockLevelParameters
from xla_ws.errors import ParameterError, Reason, Refusal, SharedMemoryError
from xla_ws.fusion.spec import Fusion
from xla_ws.fusion.wrappers import ChunkLoop
from xla_ws.hlo.graph import Node
from xla_ws.launch.choice import COST_MODEL, Choice
from xla_ws.launch.completion import completed
from xla_ws.launch.kinds import family_of
from xla_ws.launch.scaled.function import fallback_of
from xla_ws.options import Options
from xla_ws.selection import verdict
from xla_ws.targets.cards import Card


def choose(
    fusions: Sequence[Fusion],
    entries: Sequence[Entry | None],
    options: Options,
    card: Card,
    is_alone: bool = False,
) -> list[Choice]:
    """Raises `Refusal` if XLA is known or expected to do as well, unless the kernels are forced.

    A group `is_alone` if the program has no other dots, and no loop around it.
    """
    if reason := _obstacle(fusions, card):
        raise Refusal(*reason)
    fusions = _sharing_copies(fusions)
    stored = [entry for entry in entries if entry and verdict.applies(entry, fusions)]
    if not options.force and (refusal := verdict.stored_refusal(stored)):
        raise refusal
    choices = [
        _choice(fusion, entry, options, card)
        for fusion, entry in zip(fusions, entries, strict=True)
    ]
    must_run = options.force or bounds_memory(fusions, card)

    # Fitting a kernel takes its emission, so that is only for those which could win.
    expected = verdict.expected_refusal(fusions, [x.unfitted_time for x in choices], card, is_alone)
    if expected and not (must_run or stored):
        raise expected
    choices = list(map(_fastest_as_built, choices))
    for choice in choices:
        _check_fit(choice)
    is_lenient = verdict.is_lenient(fusions, card)
    seconds = [x.running_time if is_lenient else x.kernel_time for x in choices]
    expected = verdict.expected_refusal(fusions, seconds, card, is_alone)
    refusal = verdict.refusal_for_copies(stored, fusions, seconds, card) if stored else expected
    if refusal and not must_run:
        raise refusal

    if not expected:
        return choices
    # These kernels run although they are slow, so even a split that gives up fusion may help.
    return [
        choice if entry and entry.parameters else _fastest_split(choice)
        for choice, entry in zip(choices, entries, strict=True)
    ]


def _obstacle(fusions: Sequence[Fusion], card: Card) -> Reason | None:
    """Why one of them can have no kernel, if that is so."""
    for dtype in card.architecture.missing_types:
        if any(dtype in x.spec.dtypes for x in fusions):
            text = f"the {card.name.upper()} has no instructions for {dtypes.short_name(dtype)}"
            return Reason("card-lacks-type", text)
    return next(filter(None, (family_of(x.spec).obstacle(x.spec) for x in fusions)), None)


def bounds_memory(fusions: Sequence[Fusion], card: Card) -> bool:
    """Whether they work in chunks to save memory, and so run even where XLA is a little faster.

    On an untimed card it could be far faster.
    """
    chunks = (x.wrapper.count for x in fusions if isinstance(x.wrapper, ChunkLoop))
    return card.is_timed and max(chunks, default=1) > 1


def _check_fit(choice: Choice) -> None:
    """Raises `Refusal` if shared memory is too small for it, or for its fallback."""
    try:
        bound = choice.bound
        if bound.spec.is_scaled:
            fallback_of(bound)
    except SharedMemoryError:
        limit = f"the {choice.card.name.upper()}'s {choice.card.shared_memory // 1024} KiB"
        raise Refusal("shared-memory", f"even its smallest tile needs more than {limit}") from None
    except Exception:  # As for `Choice.is_buildable`, building it reports any other fault.
        return


def _choice(fusion: Fusion, entry: Entry | None, options: Options, card: Card) -> Choice:
    if entry and entry.parameters:
        choice = _configured(fusion, entry, card)
    else:
        choice = Choice.by_cost_model(fusion, card)
        if choice.family.splits_freely(fusion.spec):
            choice = _fastest_split(choice)
    if options.warp_specialize:
        return choice
    return choice.with_parameters(choice.parameters.unspecialized())


def _configured(fusion: Fusion, entry: Entry, card: Card) -> Choice:
    """Impossible parameters are a `ConfigError`."""
    try:
        return Choice(fusion, completed(fusion, entry.parameters, card), card, entry.origin)
    except ParameterError as error:
        message = f"{error}, at {fusion.dots[0].locate()}"
        raise field_error(entry.place, error.field, message) from None


def _fastest_split(choice: Choice) -> Choice:
    """It is `choice` itself if no split is faster."""
    return min((choice, *_alike(choice, choice.splits())), key=lambda x: x.unfitted_time)


def _fastest_as_built(choice: Choice) -> Choice:
    """Shared memory may cut the best tile down to one that is slower than the next best."""
    if choice.parameters.split_k > 1 or choice.origin != COST_MODEL:
        return choice
    built, wanted = choice.built_parameters, choice.parameters
    if (built.tile_m, built.tile_n) == (wanted.tile_m, wanted.tile_n):
        return choice
    for other in sorted(_alike(choice, choice.tiles()), key=lambda x: x.unfitted_time):
        if other.unfitted_time < choice.running_time and other.is_buildable:
            choice = min(choice, other, key=lambda x: x.running_time)
    return choice


def _alike(choice: Choice, parameters: Iterable[BlockLevelParameters]) -> Iterator[Choice]:
    """The choice with each of `parameters`, and specialized only if it is now."""
    for p in parameters:
        yield choice.with_parameters(p if choice.parameters.warp_specialize else p.unspecialized())


def _sharing_copies(fusions: Sequence[Fusion]) -> list[Fusion]:
    """Marks the copies that an earlier fusion reads too, since the first one pays for them."""
    seen: set[Node] = set()
    result = []
    for fusion in fusions:
        copies = [
            dataclasses.replace(x, is_shared=True) if x.node in seen else x for x in fusion.copies
        ]
        result.append(fusion.with_copies(copies))
        seen.update(copy.node for copy in copies)
    return result
