# LoRA on conversations, through trl's own script:
#   distfuse run -m trl.scripts.sft --config launch/trl/sft.yaml
# Any of these can be given on the command line too, such as --dataset_name with a folder that holds train.jsonl.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: bfloat16
dataset_name: trl-lib/Capybara
output_dir: out/sft

use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0
lora_target_modules: all-linear

learning_rate: 2.0e-4
num_train_epochs: 1
per_device_train_batch_size: 8
max_length: 1024
gradient_checkpointing: false # Turn it on if memory is short.
logging_steps: 10
report_to: none
