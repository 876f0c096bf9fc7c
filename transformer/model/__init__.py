"""The encoder-decoder and its packed inputs."""
