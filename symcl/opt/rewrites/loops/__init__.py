"""Loop rewrites. Nothing fuses across a loop's boundary, so their aim is to leave as little as possible inside."""
