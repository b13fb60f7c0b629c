"""Shared segments and their handles; usage and limits as the kernel reports them."""
