"""What changes after training: the items and their attributes, the trends, and users' events."""
