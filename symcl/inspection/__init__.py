"""What the compiler did. This package is private: its tools are reached through `Function` and `symcl.printing`."""
