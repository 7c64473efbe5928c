"""Tools that show what the compiler did. They are reached through `Function` and `symcl.printing`."""
