"""SGLang's and vLLM's servers as a gateway's backend."""
