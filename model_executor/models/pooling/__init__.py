"""Models that give one vector for a whole text: embedders, rerankers and classifiers."""
