"""`swap`: find a model's experts, try them out, and run them on moe_gg."""
