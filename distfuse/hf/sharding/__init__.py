"""Models on a mesh: their plans, their layout and their checkpoints."""
