"""Importing other programs' conversations, a module a program."""
