"""Scoring raw rows outside the service."""
