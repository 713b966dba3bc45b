"""Per-rank profiles. A rank records, attributes torch's trace to rows and writes a file; a report reads the files."""
