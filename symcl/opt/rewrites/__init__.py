"""Local rewrites of graphs. `symcl.opt.passes` lists them in the order in which they run."""
