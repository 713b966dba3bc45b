"""What knows transformers' Trainer and accelerate. Nothing here imports them: it waits until the user does."""
