"""Speed and accuracy, measured through the public API beside other implementations."""
