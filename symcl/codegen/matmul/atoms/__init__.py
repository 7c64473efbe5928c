"""Matrix instructions: a record for each, and its macros."""
