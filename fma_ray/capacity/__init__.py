"""What fits where: from a config and some devices to launchers, policies and room for models."""
