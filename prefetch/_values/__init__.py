"""Values that every layer shares. Only `tensors` imports torch."""
