"""The work behind each command, written once for every task."""
