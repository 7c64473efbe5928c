"""Each schedule on data with structure, at a size that selects it, with every element judged against float64."""
