"""Locks across processes.

A `Lock` is what users hold. Each `Hold` of it comes from a granter: the queue of one store in
`waiting.py`, or a majority of independent servers in `majority.py`.
"""
