"""The vision towers, which turn an image into rows that stand in for the embeddings of its tokens."""
