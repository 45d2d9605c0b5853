"""Batched decoding and sampling."""
