"""Users' live histories, and what else a server is told while it runs: visits and items."""
