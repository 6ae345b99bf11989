"""The helper processes that start, watch and end runs.

    caller ── template ── keeper ── [bwrap ── init ──] agent
                      └── keeper ── ...

The template is exec'd once for a caller, chooses the backend, and forks a keeper on request. A keeper serves one run at
a time, and is reused. Each is small and has one thread, so it can fork safely and cheaply whatever the caller is like.

A caller and a keeper share one socket:

    keeper: ("ready", backend, reason)
    caller: ("run", request) + the agent's descriptors    or ("hold", ceiling), to keep a pool up
    keeper: ("started", facts), then ("hit", ...) and ("warning", ...), then ("result", report); or ("error", packed)
    caller: (verb, run_id, argument), at any time, as on the control socket in the state folder

The template holds the keeper's end too, and lets go only when it has cleaned up after that keeper. So when the caller
reads the end of the stream, the run is gone.
"""
