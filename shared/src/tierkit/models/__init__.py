"""Framework-independent handling of a user's model: loading, inputs, weights, state and arrays."""
