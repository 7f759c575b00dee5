"""One module for each page of docs/reference, and the two helpers that they share."""
