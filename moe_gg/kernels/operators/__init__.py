"""The static, dynamic and jagged operators, which the layer never calls."""
