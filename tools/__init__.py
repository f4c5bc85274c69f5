"""Scripts that build and measure graph-quant. Run them as `python -m tools.NAME`."""

import os

# The peers would report their use; this comes before any of them is imported.
for _name in ("OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI", "ORT_DISABLE_TELEMETRY"):
    os.environ[_name] = "1"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
