"""Ray's side of fma-ray: thin actors around the library, and the Serve application."""
