"""Generates text with IBM's Granite 3.1 1B, whose 32 experts a layer are sharded over the devices.

It then checks the logits and the tokens against transformers, so it needs that package and torch.
It downloads 2.7 GB. Both compute in float32, where the weights take twice that.
"""

import argparse
import functools
import pathlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from jax.sharding import Mesh
from safetensors import safe_open
from tqdm import tqdm

import jax_moe_comm as moe
from jax_moe_comm.nnx import MoE

Array = jax.Array

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The layer balances only large batches, which on 8 ranks means about 600 tokens or more.
LICENCE = (pathlib.Path(__file__).parents[1] / "LICENSE").read_text()
PROMPT = " ".join(LICENCE.split()[:620]) + "\n\nWhich licence is this? Answer in one sentence."
TOLERANCE = 1e-3  # Of the largest logit.
ATTENTION = {name: f"self_attn.{name}_proj" for name in "qkvo"}
NORMS = {"attention_norm": "input_layernorm", "moe_norm": "post_attention_layernorm"}


class Granite:
    """The experts are sharded. Everything else is small, and every device computes it."""

    def __init__(self, ep: moe.Group, folder: str, config: Any, **options: Any) -> None:
        tensors, self.config = safe_open(f"{folder}/model.safetensors", "numpy"), config

        def load(name: str) -> Array:
            return jnp.asarray(tensors.get_tensor(f"model.{name}.weight").T, jnp.float32)

        self.embedding, self.norm = load("embed_tokens").T, load("norm")
        self.layers = [
            {key: load(f"layers.{i}.{name}") for key, name in (ATTENTION | NORMS).items()}
            | {"moe": MoE.from_pretrained(ep, folder, layer=i, **options)}
            for i in tqdm(range(config.num_hidden_layers), desc="Loading", unit="layer")
        ]
        self.run_layer = jax.jit(functools.partial(decoder_layer, config), donate_argnums=2)

    def empty_caches(self, length: int) -> list[Array]:
        head_size = self.config.hidden_size // self.config.num_attention_heads
        shape = 2, length, self.config.num_key_value_heads, head_size
        return [jnp.zeros(shape) for _ in self.layers]

    def __call__(self, tokens: np.ndarray, start: int, caches: list[Array]) -> tuple[Array, Any]:
        """Returns the tokens' logits, and each layer's loads. It updates `caches`."""
        x, loads = self.embed(tokens), []
        for i, layer in enumerate(self.layers):
            x, caches[i], load = self.run_layer(layer, x, caches[i], start)
            loads.append(jax.device_get(load))
        return self.logits(x), loads

    def embed(self, tokens: np.ndarray) -> Array:
        return self.embedding[tokens] * self.config.embedding_multiplier

    def logits(self, x: Array) -> Array:
        return normalize(self.config, x, self.norm) @ self.embedding.T / self.config.logits_scaling


def decoder_layer(config: Any, layer: Any, x: Array, cache: Array, start: Array) -> Any:
    positions, head_size = start + jnp.arange(len(x)), cache.shape[-1]
    normed = normalize(config, x, layer["attention_norm"])
    q, k, v = ((normed @ layer[name]).reshape(len(x), -1, head_size) for name in "qkv")
    q, k = (rotate(config, heads, positions) for heads in (q, k))
    cache = jax.lax.dynamic_update_slice_in_dim(cache, jnp.stack([k, v]), start, axis=1)
    is_past = jnp.arange(cache.shape[1])[None] <= positions[:, None]
    heads = jax.nn.dot_product_attention(q, *cache, mask=is_past, scale=config.attention_multiplier)
    x += heads.reshape(x.shape) @ layer["o"] * config.residual_multiplier

    y, stats, details = layer["moe"](normalize(config, x, layer["moe_norm"]), return_details=True)
    return x + y * config.residual_multiplier, cache, (stats.expert_load, details.rank_rows)


def normalize(config: Any, x: Array, scale: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.rms_norm_eps) * scale


def rotate(config: Any, heads: Array, positions: Array) -> Array:
    first, second = jnp.split(heads, 2, -1)
    rates = config.rope_parameters["rope_theta"] ** -(np.arange(n := first.shape[-1]) / n)
    angles = positions[:, None, None] * rates
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def generate(model: Granite, prompt: np.ndarray, most: int) -> tuple[list[int], np.ndarray]:
    """Returns the prompt with its greedy continuation, and the logits of all but the last token."""
    tokens, caches = prompt.tolist(), model.empty_caches(len(prompt) + most)
    logits, loads = model(prompt, 0, caches)
    print_loads(loads)
    all_logits = [np.asarray(logits)]
    while True:
        tokens.append(int(all_logits[-1][-1].argmax()))
        if tokens[-1] == model.config.eos_token_id or len(tokens) == len(prompt) + most:
            return tokens, np.concatenate(all_logits)
        all_logits.append(np.asarray(model(np.array(tokens[-1:]), len(tokens) - 1, caches)[0]))


def print_loads(loads: list[tuple[np.ndarray, np.ndarray]]) -> None:
    expert_loads, balanced = map(np.array, zip(*loads, strict=True))
    owned = expert_loads.reshape(*balanced.shape, -1).sum(2)
    worst = owned.max(1).argmax()
    print(f"Each rank's rows for the prompt in layer {worst}, and the busiest over the mean:")
    for name, rows in {"without balancing": owned, "as the layer ran": balanced}.items():
        ratios = rows.max(1) / rows.mean(1)
        counts = "".join(f"{count:6}" for count in rows[worst])
        print(f"  {name:18}{counts}   {ratios[worst]:.2f} (all layers' mean: {ratios.mean():.2f})")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=24, help="the most to generate")
    parser.add_argument("--quantization", choices=["fp8"], help="report what it changes")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)  # They are used only if there is no accelerator.
    jax.config.update("jax_default_matmul_precision", "highest")
    folder = snapshot_download(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = np.array(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])

    with moe.Group(Mesh(np.array(jax.devices()), ("ep",)), "ep") as ep:
        print(f"{ep.size} ranks, transport: {', '.join(ep.transports)}, {len(prompt)} tokens")
        config = transformers.AutoConfig.from_pretrained(folder)
        model = Granite(ep, folder, config, quantization=options.quantization)
        tokens, logits = generate(model, prompt, options.tokens)
        ep.check()
    del model
    print(tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True))

    # If transformers' best token is ours at each step, its greedy text is ours too.
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(torch.tensor([tokens[:-1]])).logits[0].numpy()
    error = abs(logits - expected).max() / abs(expected).max()
    same_tokens = expected[len(prompt) - 1 :].argmax(1).tolist() == tokens[len(prompt) :]
    print(f"largest error of a logit: {error:.1e} of the largest; the same tokens: {same_tokens}")
    if options.quantization:
        change = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        agreement = (logits.argmax(1) == expected.argmax(1)).mean()
        print(f"relative error of all logits: {change:.1e}; the same best token: {agreement:.1%}")
        return 0
    matches = same_tokens and error < TOLERANCE
    print("It matches transformers." if matches else "It does NOT match transformers.")
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
