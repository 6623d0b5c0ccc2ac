"""The primitives behind `ragged_scaled_dot`."""
