"""What can be reached in a graph."""

from collections.abc import Callable, Iterable


def closure[T](
    start: Iterable[T], neighbours: Callable[[T], Iterable[T]], limit: int = 400
) -> dict[T, None]:
    """Breadth first, and only so far."""
    seen = dict.fromkeys(start)
    queue = list(seen)
    limit += len(seen)
    for node in queue:
        if len(seen) < limit:
            queue += (new := [n for n in dict.fromkeys(neighbours(node)) if n not in seen])
            seen |= dict.fromkeys(new)
    return seen
