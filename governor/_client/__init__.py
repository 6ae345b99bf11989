"""The caller's side of a run: the core that the blocking and the asyncio interface share."""
