def unpack(x):
    return x
