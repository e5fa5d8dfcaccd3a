"""What a layer is made of. It needs no mesh, so that checkpoints can be described in its terms."""
