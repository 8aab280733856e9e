#!/usr/bin/env bash
# Compiles a checkpoint, serves the artifact on loopback, and runs clients against it.
#
#   benches/serving.sh SHAPE|FOLDER load [WORKLOAD…]   times the workloads of load.py
#   benches/serving.sh SHAPE|FOLDER accuracy [FLAG…]   compares logprobs with transformers
#
# A SHAPE of make_checkpoint.py is written to /dev/shm first. INGOT names the binary, and COMPILE and SERVE hold more
# flags for it.
set -euo pipefail
model=$1 client=$2
shift 2
here=$(dirname "$0") ingot=${INGOT:-target/release/ingot} port=${PORT:-8000}
read -ra compile_flags <<<"${COMPILE:-}"
read -ra serve_flags <<<"${SERVE:-}"

if [ ! -d "$model" ]; then
  [ -f "/dev/shm/$model/tokenizer.json" ] || python3 "$here/make_checkpoint.py" "$model" "/dev/shm/$model"
  model=/dev/shm/$model
fi
work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -r "$work"' EXIT
context=$(python3 -c 'import json, sys; print(min(16384, json.load(sys.stdin)["max_position_embeddings"]))' <"$model/config.json")
"$ingot" compile "$model" -o "$work/model.ingot" --max-num-batched-tokens 16384 "${compile_flags[@]}"

# The accuracy check keeps the model in f32 on the same card.
[ "$client" = accuracy ] && share=0.3 || share=0.9
launched=$(date +%s%N)
"$ingot" serve "$work/model.ingot" --port "$port" --max-model-len "$context" --gpu-memory-utilization "$share" "${serve_flags[@]}" &
server=$!
until (: >"/dev/tcp/127.0.0.1/$port") 2>/dev/null && python3 -S -c "import urllib.request as r; r.urlopen('http://127.0.0.1:$port/health')" 2>/dev/null; do
  kill -0 "$server"
  sleep 0.02
done
echo "healthy after $((($(date +%s%N) - launched) / 1000000)) ms, with $(awk '/RssAnon|RssShmem/ {kb += $2} END {print int(kb / 1024)}' "/proc/$server/status") MiB of host memory"

if [ "$client" = accuracy ]; then
  python3 "$here/accuracy.py" "$model" --port "$port" "$@"
else
  python3 "$here/load.py" --port "$port" "$@"
fi
