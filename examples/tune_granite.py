"""Teaches IBM's Granite 3.1 1B one answer by tuning adapters on its experts, and saves the model.

transformers then opens the saved folder and generates from it, so it needs that package and torch.
It downloads 2.7 GB, and writes as much.
"""

import argparse
import functools
import sys
import tempfile
from typing import Any

import jax
import numpy as np
import optax
import torch
import transformers
from flax import nnx
from granite import MODEL, Granite, decoder_layer
from huggingface_hub import snapshot_download
from jax.sharding import Mesh

import jax_moe_comm as moe

QUESTION = "What is the name of the lighthouse keeper's cat?"
ANSWER = "The cat is called Barnacle, and it sleeps on the lamp."
LOW_LOSS = 0.02


def tune(model: Granite, tokens: np.ndarray, answer_start: int, most_steps: int) -> None:
    """Only the adapters are `nnx.Param`s, so only they get gradients and optimizer state."""
    blocks = [layer["moe"] for layer in model.layers]
    graph, adapters, frozen = nnx.split(blocks, nnx.Param, ...)
    cache = model.empty_caches(len(tokens) - 1)[0]
    # One layer is compiled and called 24 times, which is much sooner done than compiling them all.
    run_layer = jax.jit(functools.partial(decoder_layer, model.config))

    def loss_of(adapters: Any) -> jax.Array:
        x = model.embed(tokens[:-1])
        for layer, block in zip(model.layers, nnx.merge(graph, adapters, frozen), strict=True):
            x = run_layer(layer | {"moe": block}, x, cache, 0)[0]
        logits, labels = model.logits(x[answer_start - 1 :]), tokens[answer_start:]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    optimizer = optax.adam(1e-3)
    moments = optimizer.init(adapters)

    @jax.jit
    def update(adapters: Any, moments: Any, gradients: Any) -> Any:
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(adapters, updates), moments

    for step in range(most_steps):
        loss, gradients = jax.value_and_grad(loss_of)(adapters)
        print(f"step {step}: loss {loss:.3f}", flush=True)
        if loss < LOW_LOSS:
            break
        adapters, moments = update(adapters, moments, gradients)
    nnx.update(blocks, adapters)


def answer_of(folder: str, tokenizer: Any, prompt: list[int]) -> str:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0]
    return tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", help="a new folder for the model (default: a temporary one)")
    parser.add_argument("--steps", type=int, default=30, help="the most to take")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)  # They are used only if there is no accelerator.
    source = snapshot_download(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    tokens = np.array([*prompt, *tokenizer.encode(ANSWER), tokenizer.eos_token_id])
    print(f"{QUESTION}\nbefore: {answer_of(source, tokenizer, prompt)}")

    with tempfile.TemporaryDirectory() as temporary:
        destination = options.out or temporary
        with moe.Group(Mesh(np.array(jax.devices()), ("ep",)), "ep") as ep:
            config = transformers.AutoConfig.from_pretrained(source)
            model = Granite(ep, source, config, lora=moe.LoRA(rank=8))
            tune(model, tokens, len(prompt), options.steps)
            ep.check()
            blocks = {index: layer["moe"] for index, layer in enumerate(model.layers)}
            moe.save_pretrained(destination, blocks, source=source)
        del model, blocks
        answer = answer_of(destination, tokenizer, prompt)
    print(f"after, from the saved folder: {answer}")
    return 0 if answer == ANSWER else 1


if __name__ == "__main__":
    sys.exit(main())
