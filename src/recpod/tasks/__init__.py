"""What a model is asked to do. Nothing outside this package knows which task it has."""
