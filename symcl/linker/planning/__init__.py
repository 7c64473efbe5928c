"""Planning: from a specialised stage to a plan spec, with its memory assigned."""
