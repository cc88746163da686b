"""What runs inside an engine's processes. Heavy libraries are imported only there."""
