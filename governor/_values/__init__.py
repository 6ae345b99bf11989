"""The values that policies are made of: their ranges, units and spelling."""
