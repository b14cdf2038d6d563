"""Expert parallelism, and gradient clipping across device meshes."""
