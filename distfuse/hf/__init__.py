"""All that knows transformers, PEFT, accelerate, trl or bitsandbytes. It imports none of them before the user does."""

TRAINING_PACKAGES = ("transformers", "peft", "accelerate")
