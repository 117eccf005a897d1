"""Moving tensors from trainer ranks to engine ranks. It has no Ray, vLLM, engine or controller code."""
