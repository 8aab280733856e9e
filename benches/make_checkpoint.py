#!/usr/bin/env python3
"""Write a Hugging Face checkpoint with a published model's shape and seeded random weights.

For timing and for parity with transformers on a GPU machine that cannot download models.
Needs torch, transformers and tokenizers. Example: make_checkpoint.py llama-3.1-8b /dev/shm/8b
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

Tensors = dict[str, torch.Tensor]
FP8_MAX = 448.0
PARAMETERS_PER_SHARD = 64
LOGIT_STD = 3.0  # about as peaked as a trained model, so that top-p sampling does realistic work


def decoder(architecture: str, model_type: str, *shape: int, **rest: object) -> dict:
    keys = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads "
        "num_key_value_heads head_dim vocab_size"
    ).split()
    return {
        "architectures": [architecture],
        "model_type": model_type,
        **dict(zip(keys, shape, strict=True)),
        "hidden_act": "silu",
        "torch_dtype": "bfloat16",
        "bos_token_id": 0,
        "eos_token_id": 1,
        **rest,
    }


def llama3(*shape: int, rope_factor: float, tied: bool) -> dict:
    rope = {
        "rope_type": "llama3",
        "factor": rope_factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    return decoder(
        "LlamaForCausalLM",
        "llama",
        *shape,
        rms_norm_eps=1e-5,
        rope_theta=500000.0,
        rope_scaling=rope,
        max_position_embeddings=131072,
        tie_word_embeddings=tied,
    )


QWEN3 = {"rms_norm_eps": 1e-6, "rope_theta": 1000000.0, "max_position_embeddings": 40960}
STATIC_FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
LLAMA_8B = llama3(32, 4096, 14336, 32, 8, 128, 128256, rope_factor=8.0, tied=False)
SHAPES = {
    "qwen3-0.6b": decoder(
        "Qwen3ForCausalLM", "qwen3", 28, 1024, 3072, 16, 8, 128, 151936, tie_word_embeddings=True, **QWEN3
    ),
    "llama-3.2-1b": llama3(16, 2048, 8192, 32, 8, 64, 128256, rope_factor=32.0, tied=True),
    "llama-3.1-8b": LLAMA_8B,
    "llama-3.1-8b-fp8": {
        **LLAMA_8B,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "naive-quantized",
            "ignore": ["lm_head"],
            "quantization_status": "frozen",
            "kv_cache_scheme": None,
            "config_groups": {
                "group_0": {"targets": ["Linear"], "weights": STATIC_FP8, "input_activations": STATIC_FP8}
            },
        },
    },
    "qwen3-30b-a3b": decoder(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        48,
        2048,
        6144,
        32,
        4,
        128,
        151936,
        tie_word_embeddings=False,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        **QWEN3,
    ),
}


@torch.no_grad()
def random_model(config: dict, seed: int) -> torch.nn.Module:
    """Every matrix keeps unit variance and no norm weight is 1, so a dropped op shows in the logits."""
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    torch.manual_seed(seed)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**plain), dtype=torch.bfloat16)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.normal_(1.0, 0.1)
        else:
            weight.normal_(0.0, weight.shape[-1] ** -0.5)
    model.model.norm.weight.mul_(LOGIT_STD)
    return model


def stored(name: str, weight: torch.Tensor, fp8: bool) -> Tensors:
    """One parameter under the names and in the types that published checkpoints use."""
    layer, _, leaf = name.rpartition(".")
    if layer.endswith("experts"):
        parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}[leaf]
        return {
            f"{layer}.{index}.{part}.weight": matrix
            for index, expert in enumerate(weight)
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True)
        }
    if not (fp8 and layer.endswith("_proj")):
        return {name: weight}
    scale = (weight.abs().max() / FP8_MAX).reshape(1)
    return {
        name: (weight.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn),
        f"{layer}.weight_scale": scale,
        f"{layer}.input_scale": torch.full_like(scale, (24 if "down" in layer else 8) / FP8_MAX),
    }


def write_weights(folder: Path, model: torch.nn.Module, fp8: bool) -> None:
    parameters = list(model.named_parameters())
    files: dict[str, str] = {}
    for start in range(0, len(parameters), PARAMETERS_PER_SHARD):
        shard = {
            key: tensor.to("cpu", copy=True)
            for name, weight in parameters[start : start + PARAMETERS_PER_SHARD]
            for key, tensor in stored(name, weight.detach(), fp8).items()
        }
        file = f"model-{start // PARAMETERS_PER_SHARD:05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        files |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def write_tokenizer(folder: Path, size: int) -> None:
    """One word per id, so that text made from N ids encodes back to the same N ids."""
    words = ["<s>", "</s>", "<unk>", *(f"w{index}" for index in range(3, size))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps(
            {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "bos_token": "<s>",
                "eos_token": "</s>",
                "unk_token": "<unk>",
                "chat_template": "{% for m in messages %}{{ m.content }} {% endfor %}",
            }
        )
    )


def copy_tokenizer(source: Path, folder: Path, size: int) -> None:
    """A real byte-level BPE tokenizer, with made-up words for the ids that it lacks."""
    tokenizer = json.loads(source.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġw{index}": index for index in range(len(vocabulary), size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="fewer layers than the published model has")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json to use, for timing text prompts")
    args = parser.parse_args()

    config = dict(SHAPES[args.shape])
    config["num_hidden_layers"] = args.layers or config["num_hidden_layers"]
    model = random_model(json.loads(json.dumps(config)), args.seed)
    args.folder.mkdir(parents=True, exist_ok=True)
    write_weights(args.folder, model, fp8="quantization_config" in config)
    (args.folder / "config.json").write_text(json.dumps(config, indent=2))
    write_tokenizer(args.folder, config["vocab_size"])
    if args.tokenizer:
        copy_tokenizer(args.tokenizer, args.folder, config["vocab_size"])


if __name__ == "__main__":
    main()
