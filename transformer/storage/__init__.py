"""The run folder. docs/run-folder.md describes the format."""
