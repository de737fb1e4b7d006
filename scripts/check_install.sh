#!/usr/bin/env bash
# Installs kvgauge as a stranger would, outside the checkout, and runs the main job with each
# install. Usage: check_install.sh PYTHON...   (the committed state is what the git URL installs)
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_QUIET=1
cd "$scratch"
"$checkout/.venv/bin/python" -m pip wheel --no-deps "$checkout"
card=(--virtual-gpu a100-40gb --kv-tokens 6400 --speed 0.7 --max-num-batched-tokens 256)
job=(-w 'prompt=100..300,output=20..100' --sweep none --precision 0.05)

mkfifo ready
"$checkout/.venv/bin/kvgauge" serve "${card[@]}" --port 0 --out served >ready &
trap 'kill $!; wait; rm -rf "$scratch"' EXIT
read -r url <ready

sources=("$scratch"/kvgauge-*.whl "git+file://$checkout")
profile=()
for python in "$@"; do
  rm -rf env
  "$python" -m venv env
  for source in "${sources[@]}"; do
    env/bin/pip uninstall --yes kvgauge 2>/dev/null
    env/bin/pip install "$source"
    env/bin/kvgauge workload pd-1:1 >/dev/null
    env/bin/kvgauge validate paper-virtual --dry-run >/dev/null
    env/bin/kvgauge gate a100-node --show >/dev/null
  done
  out=$(env/bin/python -V | tr ' ' -)
  env/bin/kvgauge validate --url "$url" "${job[@]}" "${profile[@]}" --out "$out" >/dev/null
  profile=(--profile "${profile[1]:-$out}")
  echo "passed: $out, installed from the wheel and from git"
  sources=("${sources[1]}" "${sources[0]}")
done

env/bin/pip install "$(echo "$scratch"/kvgauge-*.whl)[vllm]"
env/bin/kvgauge validate "${card[@]}" "${job[@]}" --out virtual >/dev/null
echo "passed: $out, on the virtual GPU with the vllm extra"
