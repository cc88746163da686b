"""The programs that run in requester and provider Pods.

They run from the slim image, which has only aiohttp and nvidia-ml-py. So they must import nothing
else from outside this project, not even indirectly.
"""
