#!/usr/bin/env bash
# Runs a command against the simulated GPU (docs/simulator.md):
#   tests/simulate.sh cargo test --workspace --test parity -- --ignored tiny_llama::
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
home=$root/target/simulator

# It is built apart from the workspace, because it needs this machine's vector instructions.
cargo rustc --quiet --manifest-path "$root/tests/simulator/Cargo.toml" --target-dir "$home" -- -C target-cpu=native
mkdir -p "$home/lib" "$home/cache"
for name in libcuda.so libnvrtc.so; do
  [ -L "$home/lib/$name" ] || ln -sf ../debug/libingot_simulator.so "$home/lib/$name"
done

# The simulator's cubins are PTX, and must stay out of the real cache. An NVRTC installed there is shared.
for nvrtc in "${INGOT_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/ingot}"/nvrtc-*/; do
  [ ! -d "$nvrtc" ] || [ -e "$home/cache/$(basename "$nvrtc")" ] || ln -sfn "$(realpath "$nvrtc")" "$home/cache/$(basename "$nvrtc")"
done
export INGOT_CACHE_DIR=$home/cache LD_LIBRARY_PATH=$home/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
exec "$@"
