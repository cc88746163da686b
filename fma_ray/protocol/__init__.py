"""The types that the gateway, the controller, launchers, engines and the bridge send each other.

They live here so that none of those parts has to import another. At run time this package needs
only the standard library, so it also loads under vLLM's interpreter and in the slim image.
"""
