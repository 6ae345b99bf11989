"""The openings in a closed network.

A box's network namespace has only its loopback. The keeper makes listeners in there and hands them to the proxy, one
process for each caller, which stays outside and makes every onward connection. So with no proxy there is no way out.

1. The template holds a socket pair, the *door*, and each keeper inherits one end (`door`).
2. A keeper that needs the proxy sends a control socket through the door (`_keeper.network`).
3. If no proxy is running, that wakes the template, which forks one. The proxy reads the door until it has been idle.
4. On the control socket the keeper sends the rules and, once the box's namespace exists, the listeners (`sockets`).
5. The proxy reports each refusal there before it tells the agent, and asks for sockets that lead to a published port.
6. When the keeper closes the control socket, the proxy closes all that belongs to the box.

A tunnel is relayed unread, unless it leads to one of a secret's hosts (`proxy.interception`). The keeper holds the
secrets' values and the authority's key too, but only to hand them to a new proxy if this one dies.

`door`, `sockets` and `variables` are imported by keepers, and must stay light.
"""
