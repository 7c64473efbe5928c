"""The primitive operations. Everything that users write is a function over these."""
