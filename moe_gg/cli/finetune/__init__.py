"""`moe-gg finetune`: supervised fine-tuning of a transformers MoE model, on TRL's `SFTTrainer`."""
