"""The page at /docs, and the schema that it shows."""
