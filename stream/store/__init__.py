"""Where snapshots go: a folder or an S3 prefix. docs/snapshots.md describes the layout."""
