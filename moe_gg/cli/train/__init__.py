"""`moe-gg train`: its config, text, model, steps and run folder."""
