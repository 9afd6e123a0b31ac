"""The SGLang backend: `--disaggregation-transfer-backend kvbus`."""
