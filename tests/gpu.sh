#!/usr/bin/env bash
# Everything that needs a GPU: the ignored tests, then compute-sanitizer on small models.
#
# Run it from the repository's root. On a machine with no Rust, name prebuilt binaries instead:
#   tests/gpu.sh INGOT TEST_BINARY…
set -euo pipefail
if [ $# -eq 0 ]; then
  cargo test --workspace -- --ignored
  ingot=target/debug/ingot
else
  ingot=$1
  for tests in "${@:2}"; do INGOT_BINARY=$ingot "$tests" --ignored; done
fi

# The race check keeps every access until the stream is idle, so it needs short steps, and no graphs.
sanitise() {
  for tool in memcheck racecheck synccheck; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 --force-synchronization-limit 1 \
      "$ingot" generate "tests/fixtures/$1" "${@:2}" --enforce-eager --max-num-batched-tokens 64 --max-num-seqs 2 \
      --kv-cache-memory-bytes 8M --max-tokens 3 --top-p 0.9 --prompt "$(seq -s ' ' 40)" "one more" | grep ^=========
  done
}
sanitise tiny-qwen3
sanitise tiny-fp8-static --kv-cache-dtype fp8
sanitise tiny-fp8-blocks
sanitise tiny-w4a16
sanitise tiny-qwen3-moe-fp8
