"""`recpod prepare`: from raw files of any size to data that training streams from disk."""
