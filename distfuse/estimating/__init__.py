"""What a step would hold, send and take on one rank of a mesh, worked out without a GPU and without weights."""
