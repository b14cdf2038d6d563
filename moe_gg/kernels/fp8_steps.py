"""Steps that the blockwise `fp8` recipe fuses with its casts."""


def fuses_forward(*args):
    return False


def fuses_backward(*args):
    return False
