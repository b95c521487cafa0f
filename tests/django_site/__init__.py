"""A Django project, and the checks that need it.

Django's settings are global, so each `check_*.py` runs in a pytest of its own: see `runner.py`.
"""
