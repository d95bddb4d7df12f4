"""The little that a formula needs, so that one text can build instructions or compute arrays."""

import abc
import math


class Arithmetic[T](abc.ABC):
    """Pointwise arithmetic in f32 on values of type `T`. For a `Builder` those are ids."""

    @abc.abstractmethod
    def apply(self, op: str, *args: T) -> T:
        """`op` names a row of the table in `xla_ws.pointwise`."""

    @abc.abstractmethod
    def constant(self, value: float) -> T: ...

    @abc.abstractmethod
    def compare(self, a: T, relation: str, b: T) -> T:
        """`relation` is spelled as in Python, such as `<=`."""

    def is_infinite(self, x: T) -> T:
        return self.compare(self.apply("abs", x), "==", self.constant(math.inf))

    def base(self, row_max: T) -> T:
        """What a softmax subtracts: the row max, or zero where that is minus infinity."""
        is_empty = self.compare(row_max, "==", self.constant(-math.inf))
        return self.apply("select", is_empty, self.constant(0), row_max)
