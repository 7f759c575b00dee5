"""Where a table's rows are imported from: files of HPS and SOK, RocksDB and Redis."""
