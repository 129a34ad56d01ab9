name: nvcc
description: Installs CUDA's compiler from PyPI. Without it, the build would be for the CPU only.

runs:
  using: composite
  steps:
    - shell: bash
      run: |
        pip install --target "$RUNNER_TEMP/cuda" "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"
        home="$RUNNER_TEMP/cuda/nvidia/cu13"
        ln -s lib "$home/lib64"
        echo "CUDA_HOME=$home" >> "$GITHUB_ENV"
        echo "$home/bin" >> "$GITHUB_PATH"
