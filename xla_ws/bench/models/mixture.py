"""The Llama-style decoder with a mixture of experts in the place of each MLP."""

from dataclasses import dataclass

from jax import Array

from xla_ws.bench.models import llama
from xla_ws.bench.models.common import Tree
from xla_ws.bench.workloads import experts


@dataclass(frozen=True)
class Config(llama.Config):
    layers: int = 4
    hidden: int = 1024
    experts: int = 16
    top: int = 4

    def mlp_shapes(self) -> dict[str, tuple[int, ...]]:
        each = {name: (self.experts, *shape) for name, shape in super().mlp_shapes().items()}
        return {"router": (self.width, self.experts), **each}

    def mlp(self, p: Tree, h: Array) -> Array:
        weights = p["router"], p["gate"], p["up"], p["down"]
        return experts.layer(h.reshape(-1, self.width), *weights, top=self.top).reshape(h.shape)


SIZES = {
    "full": Config(),
    "tiny": Config(
        seq=128, layers=1, width=128, heads=4, kv_heads=2, hidden=64, vocab=251, experts=4, top=2
    ),
}


inference, training, generation = llama.inference, llama.training, llama.generation
