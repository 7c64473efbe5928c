"""Tests of lowering, fusion, kernels and plans, through compiled functions."""
