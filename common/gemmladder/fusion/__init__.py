"""A user's element-wise function, on its way from torch into a kernel's epilogue."""
