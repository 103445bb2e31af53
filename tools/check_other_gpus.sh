#!/usr/bin/env bash
# Compiles one configuration of each kernel family for the GPUs that the usual build leaves out, and
# some of Hopper's with the oldest toolkit that Fulmen takes. Volta needs that toolkit too. It comes
# from FULMEN_CUDA12_NVCC, or else from conda-forge if there is micromamba.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PATH="$PWD/.venv/bin:$PATH"

samples=(sm80_{forward,all_forward,backward,paged}_fp16_d64 sm80_gemm_int8 paged_decode_fp16)
samples+=({small_forward,small_backward,paged_multi_row}_fp16_d64 fp32/forward gemv/gemv)
samples+=(linear_attention/{recurrent,chunked/prepare} layers/sampling moe/routing)

compile_samples() {
  local dir=build/samples-$1 architectures=$2 objects sample pattern
  shift 2
  cmake -S . -B "$dir" -G Ninja --log-level=WARNING -DFULMEN_TESTS=OFF -DFULMEN_CUDA=ON \
    "-DCMAKE_CUDA_ARCHITECTURES=$architectures" "$@" >/dev/null
  pattern=$(IFS='|' && echo "${samples[*]}")
  mapfile -t objects < <(ninja -C "$dir" -t targets all | grep -oE "^[^:]*($pattern)\.cu\.o")
  for sample in "${samples[@]}"; do
    [[ ${objects[*]} == *$sample.cu.o* ]] || { echo "no kernel is named $sample" >&2 && return 1; }
  done
  cmake --build "$dir" --target "${objects[@]}"
}

compile_samples current '75-real;80-real;120-real'

nvcc=${FULMEN_CUDA12_NVCC:-$PWD/build/cuda12/bin/nvcc}
if [[ ! -x $nvcc && -z ${FULMEN_CUDA12_NVCC:-} ]]; then
  if ! command -v micromamba >/dev/null; then
    echo "CUDA 12: skipped, because there is neither FULMEN_CUDA12_NVCC nor micromamba" >&2
    exit
  fi
  micromamba create --quiet --yes --prefix "$PWD/build/cuda12" --channel conda-forge \
    cuda-version=12.8 cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static cuda-cccl
fi
compile_samples volta 70-real "-DCMAKE_CUDA_COMPILER=$nvcc" -DCMAKE_CUDA_FLAGS=-Wno-deprecated-gpu-targets

samples=(sm90_{large,medium}_m_gemm_bf16 sm90_small_m_gemm_fp8 sm90_d512_backward_bf16)
compile_samples hopper-cuda12 90-real "-DCMAKE_CUDA_COMPILER=$nvcc" -DFULMEN_PTXAS_REPORTS=ON
if grep -r --include='*.ptxas' 'Potential Performance Loss' build/samples-hopper-cuda12; then
  exit 1
fi
