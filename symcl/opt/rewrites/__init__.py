"""The graph rewrites of the optimiser. `symcl.opt.passes` lists them in the order in which they run."""
