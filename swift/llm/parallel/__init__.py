"""Which ranks share rows and weights, and the engines that keep them in step."""
