"""Redis as a tier and as a ledger."""
