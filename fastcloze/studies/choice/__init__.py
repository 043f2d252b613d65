"""Forced choice: which of a row's options does a model prefer?"""
