"""`distfuse finetune`: a supervised LoRA job on a plain `Trainer`.

Data goes through `sources` and `formats`, `records`, `chats` and `tokenizing` into `rows`. `job` is the whole sequence.
"""
