"""From a peft adapter to a model that vLLM and SGLang read."""
