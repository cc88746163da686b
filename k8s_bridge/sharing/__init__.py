"""Sharing GPUs with the cluster, as the KAI Scheduler does. All of it is pure."""
