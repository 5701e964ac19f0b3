"""How a kernel is launched: the device, the launcher, strided views, and Triton's private names."""
