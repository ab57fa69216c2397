"""Images and videos: how rows name them, how they are read, and the tensors that stand for them."""
