# LoRA on preference pairs, through trl's own script:
#   distfuse run -m trl.scripts.dpo --config launch/trl/dpo.yaml
# Any of these can be given on the command line too, such as --dataset_name with a folder that holds train.jsonl.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: bfloat16
dataset_name: trl-lib/ultrafeedback_binarized
output_dir: out/dpo

use_peft: true # The reference is the same model without its adapters.
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0 # Without dropout, a pair's prompt is computed once.
lora_target_modules: all-linear

beta: 0.1
learning_rate: 1.0e-5
num_train_epochs: 1
per_device_train_batch_size: 4
max_length: 1024
gradient_checkpointing: false # Turn it on if memory is short.
logging_steps: 10
report_to: none
