"""What a request is on its way to a model: tensors, their limits, and compiled programs."""
