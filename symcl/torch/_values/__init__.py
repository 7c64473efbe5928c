"""Value analysis on the host: integer bounds and shadow copies, which settle most checks without the device."""
