"""The openings in a closed network, and the private networks between sandboxes.

    box ── veth ── its gateway: a resolver and a listener ── descriptors ──► proxy ──► allowed hosts
     └──── veth ── a namespace with one bridge and no route: a `Network`

A box's network namespace starts with only its loopback. Its *gateway* is a second namespace, which takes every address
for its own and has no way out. The keeper makes sockets in both and hands them to the *proxy*, one process for each
caller, which stays outside and makes every onward connection. So with no proxy there is no way out.

1. The template holds a socket pair, the *door*, and each keeper inherits one end (`door`).
2. A keeper that needs the proxy sends a control socket through the door (`proxy_link`).
3. If no proxy is running, that wakes the template, which forks one. The proxy reads the door until it has been idle.
4. On the control socket the keeper sends the rules and, once the box's namespace exists, the sockets (`gateway`).
5. The proxy answers each name with a made-up address (`addresses`), so a connection's address tells its name.
6. The proxy reports each refusal on the control socket before it tells the agent.
7. When the keeper closes the control socket, the proxy closes all that belongs to the box.

A connection is relayed unread, unless it leads to one of a secret's hosts (`proxy.interception`), or is plain HTTP that
has to go through the caller's own proxy (`proxy.plain_http`). The keeper holds all that the proxy knows of the box, but
only to hand it to a new proxy if this one dies.

`door` and `variables` are imported by every keeper or caller, and must stay light.
"""
