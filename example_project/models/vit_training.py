"""A data-parallel training step for the vision transformer."""

import jax
import optax
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

from models.vit import ViT


def initial_state(model: ViT, image_size: int) -> TrainState:
    variables = model.init(jax.random.key(0), jax.numpy.zeros((1, image_size, image_size, 3)))
    return TrainState.create(apply_fn=model.apply, params=variables["params"], tx=optax.adamw(1e-3))


def make_step(mesh):
    """Every device has all of the weights, and its share of the batch."""

    def step(state: TrainState, images: jax.Array, labels: jax.Array) -> TrainState:
        @jax.shard_map(mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P())
        def loss(params, images, labels):
            logits = state.apply_fn({"params": params}, images)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            return jax.lax.pmean(losses.mean(), "data")

        return state.apply_gradients(grads=jax.grad(loss)(state.params, images, labels))

    return step
