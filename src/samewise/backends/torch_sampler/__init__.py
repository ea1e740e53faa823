"""The sampler of csrc/sampler on tensors, so that the logits stay on a GPU and only a few candidates come back."""
