"""The tiers in memory that stand in front of a ledger."""
