"""Many hosts as one job: joining, sharing small values, and their devices as a mesh."""
