#!/usr/bin/env bash
# Builds run_model against the libtorch of the installed torch: build.sh [OUTPUT]
set -euo pipefail
torch=$("${PYTHON:-python}" -c 'import torch; print(torch.__path__[0])')
"${CXX:-c++}" -std=c++20 "$(dirname "$0")/run_model.cpp" -o "${1:-run_model}" \
  -isystem "$torch/include" -L"$torch/lib" -Wl,-rpath,"$torch/lib" -ltorch_cpu -lc10 -ldl
