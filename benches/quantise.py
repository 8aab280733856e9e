#!/usr/bin/env python3
"""Quantise a checkpoint by rounding to nearest, in one of the layouts that published ones have.

`load` is the reverse: it gives transformers' own model with the weights dequantised. That is the reference
and the peer for Ingot's accuracy on quantised models. Needs torch and transformers.
Example: quantise.py /dev/shm/8b /dev/shm/8b-awq awq
"""

import argparse
import json
import shutil
import sys
from collections.abc import Callable
from functools import partial
from itertools import groupby, product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.masking_utils import AttentionMaskInterface, eager_mask

Tensors = dict[str, torch.Tensor]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FP8_MAX = 448.0
BLOCK = 128
IN_ORDER, AWQ_ORDER = [0, 1, 2, 3, 4, 5, 6, 7], [0, 4, 1, 5, 2, 6, 3, 7]  # each code's nibble
CALIBRATION_TOKENS = 512
PROJECTIONS = ("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight")


def fp8_codes(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (values.float() / scale.float().to(values.device)).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def row_scales(values: torch.Tensor) -> torch.Tensor:
    return (values.abs().amax(-1, keepdim=True).float() / FP8_MAX).clamp(min=1e-12)


def through_fp8(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (fp8_codes(values, scale).float() * scale.float().to(values.device)).to(values.dtype)


def spread(factors: torch.Tensor, shape: torch.Size, rows: int, cols: int) -> torch.Tensor:
    """A factor for each element, from one for each block of this size."""
    return factors.repeat_interleave(rows, 0).repeat_interleave(cols, 1)[: shape[0], : shape[1]]


def pack(codes: torch.Tensor, order: list[int] = IN_ORDER) -> torch.Tensor:
    """Puts each eight neighbours in a row into one word."""
    shifts = 4 * torch.tensor(order, device=codes.device)
    return ((codes.long() & 15).unflatten(1, (-1, 8)) << shifts).sum(-1).int()


def unpack(words: torch.Tensor, order: list[int] = IN_ORDER) -> torch.Tensor:
    return (words[..., None] >> 4 * torch.tensor(order, device=words.device)).flatten(1) & 15


def int4(weight: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The codes, scales and zeros that cover each group's range."""
    groups = weight.float().unflatten(1, (-1, group))
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=1e-5).to(weight.dtype)
    zeros = (-low / scales).round().clamp(1, 15)
    return (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15).flatten(1), scales, zeros


def fp8_by_tensor(weight: torch.Tensor) -> Tensors:
    scale = row_scales(weight.flatten()).to(weight.dtype)
    return {"weight": fp8_codes(weight, scale), "weight_scale": scale}


def fp8_by_row(weight: torch.Tensor) -> Tensors:
    return {"weight": fp8_codes(weight, row_scales(weight)), "weight_scale": row_scales(weight)}


def fp8_by_block(weight: torch.Tensor, name: str = "weight_scale_inv") -> Tensors:
    padded = pad(weight, (0, -weight.shape[1] % BLOCK, 0, -weight.shape[0] % BLOCK))
    scales = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK)).abs().amax((1, 3)).float() / FP8_MAX
    return {"weight": fp8_codes(weight, spread(scales, weight.shape, BLOCK, BLOCK)), name: scales}


def awq(weight: torch.Tensor, group: int) -> Tensors:
    codes, scales, zeros = int4(weight, group)
    return {"qweight": pack(codes.T, AWQ_ORDER), "scales": scales.T, "qzeros": pack(zeros.T, AWQ_ORDER)}


def gptq(weight: torch.Tensor, group: int) -> Tensors:
    """As with `desc_act`, a group's columns are scattered, and alike for all weights of one input."""
    places = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
    codes, scales, zeros = int4(weight[:, places.argsort()], group)
    stored = {"qweight": pack(codes[:, places]).T, "scales": scales.T, "qzeros": pack(zeros.T - 1)}
    return stored | {"g_idx": (places // group).int()}


def w4a16(weight: torch.Tensor, group: int) -> Tensors:
    groups = weight.float().unflatten(1, (-1, group))
    scales = (groups.abs().amax(-1) / 7.5).clamp(min=1e-5).to(weight.dtype)
    codes = (groups / scales[..., None]).round().clamp(-8, 7).flatten(1) + 8
    return {"weight_packed": pack(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}


def compressed(storage: str, weights: dict[str, Any], inputs: dict[str, Any] | None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def layouts(group: int) -> dict[str, tuple[Callable[[torch.Tensor], Tensors], dict[str, Any]]]:
    """How each layout stores a matrix, and its `quantization_config`."""
    by_tensor = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    by_row, by_token = by_tensor | {"strategy": "channel"}, by_tensor | {"strategy": "token", "dynamic": True}
    by_block = by_tensor | {"strategy": "block", "block_structure": [BLOCK, BLOCK]}
    by_group = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group}
    four_bits = {"bits": 4, "group_size": group}
    return {
        "fp8-static": (fp8_by_tensor, compressed("float-quantized", by_tensor, by_tensor)),
        "fp8-dynamic": (fp8_by_row, compressed("float-quantized", by_row, by_token)),
        "fp8-blocks": (fp8_by_block, {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}),
        "w8a16": (partial(fp8_by_block, name="weight_scale"), compressed("float-quantized", by_block, None)),
        "awq": (partial(awq, group=group), {"quant_method": "awq", **four_bits}),
        "gptq": (
            partial(gptq, group=group),
            {"quant_method": "gptq", "sym": False, "desc_act": True, **four_bits},
        ),
        "w4a16": (partial(w4a16, group=group), compressed("pack-quantized", by_group, None)),
    }


def projections(model: Any) -> dict[str, Any]:
    named = model.named_modules()
    return {
        name: module for name, module in named if isinstance(module, torch.nn.Linear) and name != "lm_head"
    }


def static_scales(model: Any) -> Tensors:
    """The scales of inputs and of the KV cache, with room for twice what a run on random tokens reaches."""
    scales: Tensors = {}

    def note(name: str, _: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        scales[f"{name}.input_scale"] = 2 * row_scales(inputs[0].flatten())
        if name.endswith(("k_proj", "v_proj")):
            scales[name.replace("_proj", "_scale")] = 2 * row_scales(output.flatten())

    for name, module in projections(model).items():
        module.register_forward_hook(partial(note, name))
    model(torch.randint(model.config.vocab_size, (1, CALIBRATION_TOKENS), device=DEVICE))
    return {name: scale.cpu() for name, scale in scales.items()}


def read_tensors(folder: Path) -> Tensors:
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


@torch.no_grad()
def write(source: Path, folder: Path, layout: str, group: int = 128) -> None:
    (store, quantisation), tensors = layouts(group)[layout], read_tensors(source)
    if layout == "fp8-static":
        tensors |= static_scales(AutoModelForCausalLM.from_pretrained(source, dtype="auto").to(DEVICE))
    for module in [name.removesuffix(".weight") for name in tensors if name.endswith(PROJECTIONS)]:
        stored = store(tensors.pop(f"{module}.weight").to(DEVICE))
        tensors |= {f"{module}.{leaf}": value.contiguous().cpu() for leaf, value in stored.items()}
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": quantisation}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(tensors, folder / "model.safetensors")


def dequantised(stored: Tensors, method: str | None) -> torch.Tensor:
    """A module's weight in f32, from its tensors by their last names."""
    if "weight" in stored:
        weight = stored["weight"].float()
        if (scales := stored.get("weight_scale_inv", stored.get("weight_scale"))) is None:
            return weight
        is_in_blocks = scales.numel() > 1 and len(scales) < len(weight)
        return weight * (
            spread(scales, weight.shape, BLOCK, BLOCK) if is_in_blocks else scales.reshape(-1, 1)
        )
    if method == "awq":
        codes, zeros = unpack(stored["qweight"], AWQ_ORDER).T, unpack(stored["qzeros"], AWQ_ORDER).T
    elif method == "gptq":
        codes, zeros = unpack(stored["qweight"].T), unpack(stored["qzeros"]).T + 1
    else:
        codes, zeros = unpack(stored["weight_packed"]), torch.full_like(stored["weight_scale"], 8)
    scales = stored["scales"].T if "scales" in stored else stored["weight_scale"]
    groups = stored.get("g_idx", torch.arange(codes.shape[1]) // (codes.shape[1] // scales.shape[1]))
    return (codes - zeros[:, groups].float()) * scales[:, groups].float()


def attend_through_fp8(
    module: Any, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *rest: Any, **named: Any
) -> Any:
    eager = sys.modules[module.__module__].eager_attention_forward
    keys, values = through_fp8(keys, module.k_scale), through_fp8(values, module.v_scale)
    return eager(module, queries, keys, values, *rest, **named)


AttentionInterface.register("fp8_cache", attend_through_fp8)
AttentionMaskInterface.register("fp8_cache", eager_mask)


@torch.no_grad()
def load(folder: Path, dtype: torch.dtype, fp8_cache: bool = False) -> Any:
    """In f32, activations stay exact. In other types they go through FP8 where the checkpoint says so."""
    fields = json.loads((folder / "config.json").read_text())
    quantisation = fields.pop("quantization_config", {})
    tensors, weights = read_tensors(folder), {}
    for module, names in groupby(sorted(tensors), lambda name: name.rpartition(".")[0]):
        stored = {name.rpartition(".")[2]: tensors[name].to(DEVICE) for name in names}
        if stored.keys() & {"weight", "qweight", "weight_packed"}:
            weights[f"{module}.weight"] = (
                dequantised(stored, quantisation.get("quant_method")).to(dtype).cpu()
            )
    weights |= {name: value for name, value in tensors.items() if name.endswith(".bias")}
    config = AutoConfig.for_model(**fields)
    model = (
        MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        .from_pretrained(None, config=config, state_dict=weights, dtype=dtype, attn_implementation="eager")
        .to(DEVICE)
    )
    if dtype == torch.float32:
        return model

    if any(group["input_activations"] for group in quantisation.get("config_groups", {}).values()):
        for name, module in projections(model).items():
            module.register_forward_pre_hook(partial(quantise_input, tensors.get(f"{name}.input_scale")))
    if "weight_block_size" in quantisation:
        for module in projections(model).values():
            if module.in_features % BLOCK == 0:
                module.register_forward_pre_hook(quantise_groups)
    if fp8_cache:
        model.set_attn_implementation("fp8_cache")
        for (index, layer), name in product(enumerate(model.model.layers), ["k_scale", "v_scale"]):
            scale = tensors.get(f"model.layers.{index}.self_attn.{name}", torch.ones(()))
            setattr(layer.self_attn, name, scale)
    return model


def quantise_input(scale: torch.Tensor | None, _: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return through_fp8(inputs[0], row_scales(inputs[0]) if scale is None else scale)


def quantise_groups(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    groups = inputs[0].unflatten(-1, (-1, BLOCK))
    return through_fp8(groups, row_scales(groups)).flatten(-2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("layout", choices=layouts(0))
    parser.add_argument("--group", type=int, default=128, help="the columns that share a scale in four bits")
    args = parser.parse_args()
    write(args.source, args.folder, args.layout, args.group)


if __name__ == "__main__":
    main()
