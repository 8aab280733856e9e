#!/usr/bin/env bash
# Everything that needs a GPU: the ignored tests, then compute-sanitizer on a small model.
#
# Run it from the repository's root. On a machine with no Rust, name prebuilt binaries instead:
#   tests/gpu.sh INGOT TEST_BINARY…
set -euo pipefail
if [ $# -eq 0 ]; then
  cargo test --workspace -- --ignored
  ingot=target/debug/ingot
else
  ingot=$1
  for tests in "${@:2}"; do "$tests" --ignored; done
fi

for tool in memcheck racecheck synccheck; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 "$ingot" generate tests/fixtures/tiny-qwen3 \
    --max-num-batched-tokens 256 --max-num-seqs 2 --kv-cache-memory-bytes 64M --max-tokens 3 --top-p 0.9 \
    --prompt "$(seq -s ' ' 90)" "one more" "and a third"  | grep ^=========
done
