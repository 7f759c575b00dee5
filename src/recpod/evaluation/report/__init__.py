"""What a run found, for people: its report, and how it compares with others."""
