"""Raw cells as ids, numbers, labels and times."""
