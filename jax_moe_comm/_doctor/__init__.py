"""`python -m jax_moe_comm doctor`: it tries and times each transport."""
