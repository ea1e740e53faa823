"""A package, since programs for vLLM import `LoRARequest` from `lora.request`."""
