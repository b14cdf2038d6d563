"""`parity`: compare a model, as moe_gg runs it, with the same model on the looped reference."""
