#!/usr/bin/env bash
# Usage: check.sh [SHAPES [DEVICE]]. Joins the bundle beside it, runs the doctor, and benchmarks a generated checkpoint
# of each shape. Commas separate them.
set -euo pipefail
shapes=${1:-qwen3-0.6b,granite-1b-a400m,qwen3.5-0.8b} device=${2:-cuda:0}
cd "$(dirname "$0")"

sha256sum --check --quiet SHA256SUMS
if ! cmp -s SHA256SUMS tokenwire/SHA256SUMS; then
  rm -rf tokenwire
  mkdir tokenwire
  cat bundle.tar.xz.* | tar -C tokenwire -xJ
  cp SHA256SUMS tokenwire
fi
cd tokenwire

# NVIDIA's libraries come from pip's packages if they are there, and otherwise from the system.
if nvidia=$(python3 -c 'import nvidia; print(list(nvidia.__path__)[0])' 2>/dev/null); then
  export LD_LIBRARY_PATH=$nvidia/cu13/lib:$nvidia/cudnn/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi
libraries=("$PWD"/onnxruntime/libonnxruntime.so.*)
export TOKENWIRE_ORT_LIBRARY=${libraries[0]} TOKENWIRE_OPERATOR_CACHE=$PWD/operators TOKENWIRE_DEVICE=$device

./node dist/cli/main.js doctor
for shape in ${shapes//,/ }; do ./node test/bench/generated.js "$shape"; done
