"""What can be reached in a graph."""

from collections.abc import Callable, Iterable


def closure[T](
    start: Iterable[T], neighbours: Callable[[T], Iterable[T]], limit: int = 400
) -> dict[T, None]:
    """The nodes that `start` leads to, breadth first. It stops after about `limit` new ones."""
    seen = dict.fromkeys(start)
    queue = list(seen)
    limit += len(seen)
    for node in queue:
        if len(seen) >= limit:
            break
        for neighbour in neighbours(node):
            if neighbour not in seen:
                seen[neighbour] = None
                queue.append(neighbour)
    return seen
