"""`peak_bytes` under a named device, beside XLA's own analysis of the same float32 step.

XLA compiles each step for this machine's CPU. Its figure is the arguments, the results that reuse
no argument, and the temporary memory. By default it does some things that only suit a CPU, so the
table also has its figure without those.
"""

import statistics

import jax
import jax.numpy as jnp
import optax

from benchmarks.jax_models import Encoder, Llama, Mixer, Recurrent, ResNet, Stack, UNet
from pytest_flops import count

ADAM, SGD = optax.adamw(1e-3), optax.sgd(0.1, momentum=0.9)


def tokens(*shape):
    return jax.ShapeDtypeStruct(shape, "int32")


def images(batch, side):
    return jax.ShapeDtypeStruct((batch, side, side, 3), "float32")


def training(model, x, optimizer=ADAM, donates=True, microbatches=1):
    """Return a jitted training step and its arguments."""
    key = jax.eval_shape(jax.random.key, 0)
    logits, variables = jax.eval_shape(model.init_with_output, key, x)
    params = variables.pop("params")

    def gradient(params, others, x, labels, key):
        def loss(params):
            logits, _ = model.apply(others | {"params": params}, x, rngs=key, mutable=list(others))
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        return jax.grad(loss)(params)

    def step(params, state, others, x, labels, key):
        if microbatches == 1:
            grads = gradient(params, others, x, labels, key)
        else:

            def add(total, batch):
                return jax.tree.map(jnp.add, total, gradient(params, others, *batch, key)), None

            parts = [whole.reshape(microbatches, -1, *whole.shape[1:]) for whole in (x, labels)]
            grads, _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), parts)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.eval_shape(optimizer.init, params)
    arguments = params, state, variables, x, tokens(*logits.shape[:-1]), key
    return jax.jit(step, donate_argnums=(0, 1) if donates else ()), arguments


def gpt2(depth=4, **how):
    return Stack(Encoder, (12, True), depth, 768, 50257, **how)


def llama(depth=4, experts=0, **how):
    return Stack(Llama, (32, experts), depth, 2048, 32000, **how)


STEPS = {
    "GPT-2": lambda: training(gpt2(), tokens(4, 1024)),
    "GPT-2, state not donated": lambda: training(gpt2(), tokens(2, 256), donates=False),
    "GPT-2, 4 microbatches": lambda: training(gpt2(3), tokens(8, 512), microbatches=4),
    "GPT-2, scanned": lambda: training(gpt2(12, is_scanned=True), tokens(4, 512)),
    "TinyLlama": lambda: training(llama(), tokens(2, 1024)),
    "TinyLlama, checkpointed": lambda: training(llama(is_remat=True), tokens(4, 1024)),
    "TinyLlama, scanned and checkpointed": lambda: training(
        llama(22, is_scanned=True, is_remat=True), tokens(4, 2048)
    ),
    "TinyLlama with 4 experts": lambda: training(llama(2, experts=4), tokens(4, 512)),
    "BERT with dropout": lambda: training(
        Stack(Encoder, (12, False, 0.1), 3, 768, 30522), tokens(16, 128)
    ),
    "ViT-B/16": lambda: training(Stack(Encoder, (12,), 4, 768, 1000), images(32, 224)),
    "Mixer-B/16": lambda: training(Stack(Mixer, (), 4, 768, 1000), images(32, 224)),
    "LSTM language model": lambda: training(Stack(Recurrent, (), 2, 1024, 10000), tokens(64, 128)),
    "ResNet-18": lambda: training(ResNet(), images(64, 224), SGD),
    "U-Net": lambda: training(UNet(), images(16, 64)),
}


# By default, XLA hands a CPU's reductions to a library that needs each broadcast stored. It also
# orders the work for many threads instead of little memory, and drops checkpoints' barriers.
WITHOUT_CPU_HABITS = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cse_barrier_expander",
}


def xla_bytes(lowered, options):
    """The quality of the machine code does not change the buffers, so no time is spent on it."""
    used = lowered.compile(options | {"xla_backend_optimization_level": 0}).memory_analysis()
    held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    return held + used.temp_size_in_bytes


def peaks():
    table, errors = [], []
    for case, build in STEPS.items():
        step, arguments = build()
        ours = count.using(step=True, device="h100")(step, *arguments).peak_bytes
        lowered = step.lower(*arguments)
        theirs = [xla_bytes(lowered, options) for options in ({}, WITHOUT_CPU_HABITS)]
        errors.append([abs(ours / nbytes - 1) for nbytes in theirs])
        cells = (f"{nbytes >> 20:,} MiB ({ours / nbytes - 1:+.1%})" for nbytes in theirs)
        table.append([case, f"{ours >> 20:,} MiB", *cells])
    for name, summary in (("median error", statistics.median), ("worst error", max)):
        table.append([name, "", *(f"{summary(side):.1%}" for side in zip(*errors, strict=True))])
    return table
