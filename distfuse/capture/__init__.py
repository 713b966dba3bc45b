"""From the user's Python to graphs, and from compiled programs back to calls that autograd understands."""
