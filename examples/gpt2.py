"""The pretrained distilgpt2 and its tokenizer. They take 350 MB from Hugging Face."""

import functools
from pathlib import Path
from typing import Any

import corpus
import jax
import jax.numpy as jnp
import numpy as np
import transformer
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer

MODEL = "distilbert/distilgpt2"

loss = jax.jit(functools.partial(transformer.loss, heads=12))


def pretrained() -> Any:
    """The checkpoint in bfloat16, so that every run starts from the same weights."""
    path = hf_hub_download(MODEL, "model.safetensors")

    def array(name: str) -> np.ndarray:
        # Opened for each array, so that the float32 file is never in memory whole.
        with safe_open(path, "numpy") as file:
            return file.get_tensor(f"transformer.{name}").astype(jnp.bfloat16)

    def layer(name: str) -> dict[str, np.ndarray]:
        weight = "scale" if "ln_" in name else "kernel"
        return {weight: array(f"{name}.weight"), "bias": array(f"{name}.bias")}

    parts = {"norm1": "ln_1", "qkv": "attn.c_attn", "out": "attn.c_proj"}
    parts |= {"norm2": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"}
    return {
        "embedding": array("wte.weight"),
        "position": array("wpe.weight"),
        "blocks": [{k: layer(f"h.{i}.{name}") for k, name in parts.items()} for i in range(6)],
        "norm": layer("ln_f"),
    }


def windows(text: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation windows of 65 tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    words = " ".join(corpus.read(text).split())
    return corpus.split(np.array(tokenizer.encode(words).ids), 65)
