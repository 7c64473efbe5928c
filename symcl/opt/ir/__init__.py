"""The loop IR: tensors with bound shapes, each defined by a formula for one element."""
