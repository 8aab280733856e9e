#!/usr/bin/env python3
"""Write a one-file bf16 Llama checkpoint as GGUF, so that llama-bench can time the same weights.

For timing only: it carries no vocabulary and keeps transformers' RoPE row order.
Needs gguf and numpy. Example: to_gguf.py SNAPSHOT_FOLDER model.gguf
"""

import argparse
import json
from pathlib import Path

import gguf
import numpy as np


def convert(folder: Path, output: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(output, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    data = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, entry in json.loads(data[8:start]).items():
        if name == "__metadata__":
            continue
        renamed = names.get_name(name, try_suffixes=(".weight",))
        if renamed is None or entry["dtype"] != "BF16":
            raise SystemExit(f"{name} is not a bf16 tensor of a Llama model")
        first, last = entry["data_offsets"]
        bits = np.frombuffer(data[start + first : start + last], np.uint16).reshape(entry["shape"])
        if bits.ndim == 1:
            writer.add_tensor(renamed, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            writer.add_tensor(renamed, bits.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    convert(args.folder, args.output)


if __name__ == "__main__":
    main()
