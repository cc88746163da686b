"""Forking processes from pre-imported code, and owning them. Standard library only.

launcher ─▶ zygote ─fork─▶ keeper ─fork─▶ worker ─▶ whatever the engine starts
    └────────── lifeline ─────┘
"""
