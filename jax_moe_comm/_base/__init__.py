"""What every other folder uses: checks, errors, constants, index arithmetic and JAX's quirks."""
