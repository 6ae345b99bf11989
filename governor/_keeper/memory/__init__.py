"""A box's memory: its ceilings, what it borrows from its pool, and holding it when the pool has none to lend."""
