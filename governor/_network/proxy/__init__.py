"""The proxy process. It runs on asyncio, so a keeper must never import it."""
