"""Update rules and learning rates."""
