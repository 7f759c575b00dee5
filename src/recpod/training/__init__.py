"""The step, the loop, evaluation, checkpoints and the run folder."""
