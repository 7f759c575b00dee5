"""What the server reports: statistics, metrics and the request log."""
