"""How a matrix of weights is kept in memory and multiplied: one class for each format."""
