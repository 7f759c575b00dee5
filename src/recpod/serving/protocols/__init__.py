"""How requests arrive: HTTP and gRPC, with the rules that they share."""
