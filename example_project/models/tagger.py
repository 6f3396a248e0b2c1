"""A Flax NNX model that labels each token of a text."""

import jax
from flax import nnx


class Tagger(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, width: int = 128, labels: int = 17) -> None:
        self.embed = nnx.Embed(20_000, width, rngs=rngs)
        self.context = nnx.Conv(width, width, 5, rngs=rngs)
        self.recurrent = nnx.RNN(nnx.GRUCell(width, width, rngs=rngs), rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(width, labels, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nnx.relu(self.context(self.embed(tokens)))
        return self.head(self.dropout(self.recurrent(x)))
