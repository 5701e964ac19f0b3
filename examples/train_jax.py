"""Trains the model of `ottava train` with Flax and Optax, on all devices, and saves it with Orbax.

    python examples/train_jax.py --recipe delayed --checkpoints checkpoints

Run again with more `--steps`, it goes on from the last checkpoint.
"""

import argparse
import functools
import sysconfig
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import linen as nn
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import ottava.jax as te
from ottava.cli.options import PRESETS, Preset
from ottava.common.recipe import RECIPES


class ByteModel(nn.Module):
    """Llama-style, on bytes. The embedding and the output head stay in high precision."""

    preset: Preset

    @nn.compact
    def __call__(self, windows: jax.Array) -> jax.Array:
        """The mean loss, in nats, of predicting each byte from those before it."""
        preset = self.preset
        init = nn.initializers.normal((0.4 / preset.hidden) ** 0.5)
        x = nn.Embed(256, preset.hidden, jnp.bfloat16, embedding_init=nn.initializers.normal(1.0))(windows[:, :-1])
        for _ in range(preset.layers):
            x = te.flax.TransformerLayer(
                preset.hidden,
                preset.ffn,
                preset.heads,
                num_gqa_groups=preset.heads // 2,
                layernorm_type="rmsnorm",
                hidden_dropout=0.0,
                attention_dropout=0.0,
                mha_kernel_init=init,
                mlp_kernel_init=init,
                mlp_activations=("silu", "linear"),
                enable_relative_embedding=False,
                enable_rotary_pos_emb=True,
                rotary_pos_emb_group_method="alternate",
                scale_attn_logits=True,
                scaled_query_init=False,
            )(x)
        logits = nn.Dense(256, use_bias=False, dtype=jnp.bfloat16)(te.flax.LayerNorm(layernorm_type="rmsnorm")(x))
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), windows[:, 1:]).mean()


def initial_state(model: ByteModel, optimizer: optax.GradientTransformation) -> dict[str, Any]:
    windows = jnp.zeros((model.preset.batch, model.preset.context + 1), jnp.int32)
    variables = nn.unbox(model.init(jax.random.key(0), windows))
    return {"variables": variables, "optimizer": optimizer.init(variables["params"])}


def train_step(model: ByteModel, optimizer: optax.GradientTransformation, state: Any, windows: jax.Array) -> Any:
    variables = state["variables"]
    loss, grads = jax.value_and_grad(model.apply)(variables, windows)
    updates, moments = optimizer.update(grads["params"], state["optimizer"], variables["params"])
    # Under delayed scaling, the "gradient" of the other collection is its next value.
    variables = te.update_collections({"params": optax.apply_updates(variables["params"], updates)}, grads)
    return {"variables": variables, "optimizer": moments}, loss


def batch(text: np.ndarray, preset: Preset, step: int) -> np.ndarray:
    starts = np.random.default_rng(step).integers(len(text) - preset.context, size=(preset.batch, 1))
    return text[starts + np.arange(preset.context + 1)].astype(np.int32)


def train(preset: Preset, text: np.ndarray, steps: int, checkpoints: ocp.CheckpointManager) -> None:
    schedule = optax.warmup_cosine_decay_schedule(0, preset.learning_rate, steps // 10, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95, weight_decay=0.01))
    model, replicated = ByteModel(preset), NamedSharding(jax.sharding.get_mesh(), PartitionSpec())
    create = jax.jit(functools.partial(initial_state, model, optimizer), out_shardings=replicated)
    step = jax.jit(functools.partial(train_step, model, optimizer), out_shardings=replicated, donate_argnums=0)
    done = checkpoints.latest_step() or 0
    state = checkpoints.restore(done, args=ocp.args.StandardRestore(create.eval_shape())) if done else create()
    for number in range(done + 1, steps + 1):
        state, loss = step(state, batch(text, preset, number))
        if number % 10 == 0 or number in (done + 1, steps):
            print(f"step {number}: loss {float(loss):.3f}", flush=True)
        if number % 100 == 0 or number == steps:
            checkpoints.save(number, args=ocp.args.StandardSave(state))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", choices=RECIPES, default="current")
    parser.add_argument("--size", choices=PRESETS, default="tiny")
    parser.add_argument("--steps", type=int, help="in all (default: the size's own)")
    parser.add_argument("--text", type=Path, help="a file (default: modules of Python's standard library)")
    parser.add_argument("--checkpoints", type=Path, required=True, help="a folder")
    arguments = parser.parse_args()
    preset, recipe = PRESETS[arguments.size], RECIPES[arguments.recipe]()
    files = [arguments.text] if arguments.text else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
    if len(text) <= preset.context:
        parser.error(f"--text has {len(text)} bytes; pass more than {preset.context}")
    with (
        jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))),
        te.autocast(recipe is not None, recipe, te.MeshResource(dp_resource="data")),
        ocp.CheckpointManager(
            arguments.checkpoints.resolve(), options=ocp.CheckpointManagerOptions(max_to_keep=2)
        ) as manager,
    ):
        train(preset, text, arguments.steps or preset.steps, manager)


if __name__ == "__main__":
    main()
