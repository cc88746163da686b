"""Inject faults under live traffic, on a real Ray of two nodes. The engine is a double."""
