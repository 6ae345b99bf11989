"""The helper processes: the template, a keeper with its loop and its peers, the spawner and the init."""
