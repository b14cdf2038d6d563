"""`moe-gg bench`: what it times, and how."""
