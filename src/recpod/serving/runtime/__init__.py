"""A worker process: its loaded models, their queues and their batches."""
