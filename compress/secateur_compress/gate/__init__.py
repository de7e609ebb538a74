"""The gate: is a candidate provably within the budget of its parent, and if not, what would it take?"""
