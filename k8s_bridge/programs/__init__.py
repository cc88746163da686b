"""The two small programs that run in Pods. They import neither Ray nor torch."""
