"""Stores, the watches that fill them, and the informers and listers that share them."""
