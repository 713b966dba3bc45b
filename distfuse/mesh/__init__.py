"""Start-up, meshes, sharding and failure handling for many ranks."""
