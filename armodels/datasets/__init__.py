"""From files to batches: finding, splitting, encoding and cutting data."""
