"""Starting from an earlier run, or from pretrained tables."""
