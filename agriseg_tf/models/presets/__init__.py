"""The presets that `backbone` selects. Each is a network with its working size, sampling, loss and schedule."""
